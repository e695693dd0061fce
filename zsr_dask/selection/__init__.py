"""Folds, scores, search and nested cross-validation."""
