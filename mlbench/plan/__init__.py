"""From what the user asked for to a list of points, each with its baseline. Imports no torch."""
