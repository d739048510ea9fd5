"""Converting chat and preference rows to conversations, token ids and labels."""
