"""Tokenizer loading, inspection, special tokens and editing."""
