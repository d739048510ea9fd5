"""Detection and redaction of credentials."""
