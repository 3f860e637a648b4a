"""Figures in one style, on ordinary Matplotlib axes, drawn from DataFrames and arrays.

`chart`, `scales` and `line_styles` are shared. Each other module plots one group of figures.
"""
