"""Finite prediction tasks, given as arrays."""
