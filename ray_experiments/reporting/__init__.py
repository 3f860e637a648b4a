"""Presents results as tables, figures and the HTML report."""
