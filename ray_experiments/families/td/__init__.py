"""Off-policy TD prediction: built-in and users' rules, on tasks that are solved exactly."""
