"""One file or package for each question."""
