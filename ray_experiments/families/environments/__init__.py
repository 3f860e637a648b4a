"""A study's Gymnasium environment: how it is identified, and how it is sent to a worker."""
