"""Runs mmaction2's own train.py, with all its flags."""

import sys

from bgdebias_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
