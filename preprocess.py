#!/usr/bin/env python3
"""The same as `rnnlm preprocess`."""

import sys

from rnnlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["preprocess", *sys.argv[1:]]))
