"""Training batches of chat and preference data."""
