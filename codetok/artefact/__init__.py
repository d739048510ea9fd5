"""The output directory, and the manifest that records how its tokenizer was created."""
