"""Pre-tokenizers as automata, which kernels can run and which can be proved equivalent."""
