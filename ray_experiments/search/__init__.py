"""Decides which instances to try (samplers) and how many runs each gets (pruners).

Every decision is a function of the seed and the stored results, never of timing. A resumed study
therefore replays its earlier decisions from the store.
"""
