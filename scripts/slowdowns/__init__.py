"""Three small projects, the faults that are planted in them, and changes that cost nothing."""
