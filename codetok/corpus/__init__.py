"""Corpus reading: file discovery, blocks, record readers, sampling and the hold-out split."""
