"""Learn merges from word counts."""
