"""File discovery: listing a source's files in a directory, at a URL, or in a Hub dataset."""
