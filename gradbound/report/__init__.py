"""Figures, tables, verdicts and the page, from stored results only."""
