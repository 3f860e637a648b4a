"""The batches, rows and outcomes of functions that train several runs in one call."""
