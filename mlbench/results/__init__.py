"""Saved results: their schema and folder, and the statistics, rows and DataFrames made of them."""
