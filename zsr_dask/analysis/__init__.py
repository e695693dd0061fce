"""Scores, importance, diagnosis and assessment, from a plain record of a run."""
