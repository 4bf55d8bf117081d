#!/usr/bin/env python3
"""The same as `rnnlm sample`."""

import sys

from rnnlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
