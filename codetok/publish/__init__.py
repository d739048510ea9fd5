"""Model card generation and upload to the Hugging Face Hub."""
