"""Train a tokenizer: the same as `codetok train`."""

import sys

from codetok.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
