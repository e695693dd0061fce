"""Plots and the HTML report. matplotlib is imported only when something is drawn."""
