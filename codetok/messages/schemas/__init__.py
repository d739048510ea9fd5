"""Parsing chat and preference rows of every supported schema into examples."""
