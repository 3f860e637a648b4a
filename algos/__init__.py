"""Learning rules: the TD updates with their compiled driver, and policy gradient."""
