"""Statistics, as small functions on arrays and DataFrames."""
