"""Estimators, their training on folds, and saving and loading."""
