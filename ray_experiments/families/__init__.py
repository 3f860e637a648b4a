"""One package for each algorithm family. `core/registry.py` lists them."""
