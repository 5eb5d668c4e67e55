"""Reads the tables that come with outside samples."""

import csv


def read_table(path):
    """Returns the rows of a tab-separated file, each by its column's name. There is at least one."""
    with path.open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert rows
    return rows
