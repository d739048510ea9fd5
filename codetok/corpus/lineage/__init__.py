"""Applying a tokenizer's lineage to a source: inherited settings, exclusions and the hold-out.

A record applies to every file under one of its roots, whichever path refers to the file. A later
job's setting overrides an earlier one's, except that `exclude` accumulates until it is set to `[]`.
"""
