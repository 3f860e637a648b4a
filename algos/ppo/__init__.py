"""Proximal policy optimisation, compiled with Numba. Start reading at `learner.py`."""
