"""One reader per file format. Each parses a block of a file into rows."""
