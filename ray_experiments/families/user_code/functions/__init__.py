"""The entries of a study's `functions`: reading them, and calling them."""
