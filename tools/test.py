"""Runs mmaction2's own test.py, with all its flags."""

import sys

from bgdebias_cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
