"""Tables, plots and pages made from records. Never imports torch."""
