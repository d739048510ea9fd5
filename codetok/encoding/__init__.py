"""Encode texts and word tables to ids."""
