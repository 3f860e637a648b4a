"""A results directory as DataFrames. Nothing here starts Ray or runs a user's code."""
