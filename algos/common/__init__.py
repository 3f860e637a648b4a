"""Code shared by the control algorithms: rollouts, policies, GAE and normalization."""
