"""Runs as JSON, a terminal table, a plot and a page."""
