"""The entries of a study's `commands`: reading them, and running them."""
