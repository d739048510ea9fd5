"""Render evaluations and sweeps as tables, charts and HTML pages."""
