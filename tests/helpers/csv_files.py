"""Reading the CSV files that the commands write."""

import csv
from pathlib import Path


def read_csv(path):
    """Return each row as a dictionary."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
