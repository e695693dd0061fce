"""Plots and the HTML report. All but `page` import matplotlib, which is slow to load."""
