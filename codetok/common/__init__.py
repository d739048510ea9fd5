"""Utilities that every layer shares."""
