"""Show how a text is tokenized: the same as `codetok viz`."""

import sys

from codetok.cli import main

if __name__ == "__main__":
    main(["viz", *sys.argv[1:]])
