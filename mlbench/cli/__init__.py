"""The command line: its parser, help and progress."""
