"""Check that all runtimes produce the same ids, and that a model's files match its tokenizer."""
