"""What every layer shares: typed records, the interface of an algorithm family, and parameters."""
