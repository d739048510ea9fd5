"""Byte-level access to one file: local or remote, compressed or not."""
