"""One module per command, each with a `run_command` function."""
