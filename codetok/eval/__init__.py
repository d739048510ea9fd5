"""Tokenizer evaluation. Metrics are returned as typed results and are never printed."""
