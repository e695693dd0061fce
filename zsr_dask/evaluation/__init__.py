"""Searching, cross-validating and comparing models, and the results of those."""
