"""Model directories: validation, embedding resizing and GGUF export."""
