#!/usr/bin/env python3
"""The same as `rnnlm train`."""

import sys

from rnnlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
