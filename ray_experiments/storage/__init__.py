"""The results directory. docs/store.md specifies its format."""
