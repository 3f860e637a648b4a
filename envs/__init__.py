"""Finite prediction tasks and batched control environments."""
