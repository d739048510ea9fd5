"""Compile kernels to machine code and load them. This package has no text-specific code."""
