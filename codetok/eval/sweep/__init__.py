"""Compare several vocabulary sizes from one merge run."""
