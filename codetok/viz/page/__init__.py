"""Data for the interactive page, and the static token map for notebooks."""
