"""What the parent and its workers share. It needs only the standard library."""
