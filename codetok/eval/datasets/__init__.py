"""Load the datasets of an evaluation."""
