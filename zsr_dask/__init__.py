"""Predict hourly readings at a site that has never had a monitor."""

__version__ = "0.1.0"
