"""Compiled neural-network building blocks, independent of any learning algorithm."""
