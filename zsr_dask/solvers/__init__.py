"""Optimisation over blocks of NumPy arrays, with no knowledge of stores or clusters."""
