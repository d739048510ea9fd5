"""One module per job, each a sequence of library calls that reads top to bottom."""
