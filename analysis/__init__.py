"""Statistics, figures and reports, computed from DataFrames and arrays."""
