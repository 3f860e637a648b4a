"""Editable PyTorch versions of the built-in algorithms. Each file stands alone."""
