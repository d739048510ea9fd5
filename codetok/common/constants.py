"""Shared constants. This module has no imports, so that any layer can import it."""

MAX_VOCAB_SIZE = 4_000_000
IGNORE_INDEX = -100  # the label that trainers exclude from the loss
