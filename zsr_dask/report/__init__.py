"""Plots. They use no pyplot, so they need no display and leave no state behind."""
