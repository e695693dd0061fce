"""The store, reading files, problems, derived features and generators."""
