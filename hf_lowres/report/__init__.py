"""Presentation of results as an HTML report and as terminal output."""
