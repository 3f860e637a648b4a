"""Off-policy TD rules, and the driver that compiles and runs any of them."""
