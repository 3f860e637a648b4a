"""The Ray engine: sessions, the Tuner and its trainable."""
