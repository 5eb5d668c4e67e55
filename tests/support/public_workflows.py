"""Copies of public repositories, each as a project with a runner file for every set of labels that it uses."""

import csv
import tempfile
from pathlib import Path

from tests.support.cli import ci_matrix

# A current and an outdated driver for each vendor.
DRIVERS = {
    "new": {"cuda": "580.65.06", "gaudi": "1.22.0", "rocm": "6.14.14", "xpu": "1.6.33578"},
    "old": {"cuda": "470.82.01", "gaudi": "1.18.0", "rocm": "6.3.6", "xpu": "1.3.27642"},
}


def projects(table, checkouts):
    """Gives each repository's name, a scratch project that links to its files, and its listed workflows.

    `table` has the columns repo, commit and path. `checkouts` holds a folder OWNER+NAME@COMMIT7 for each commit.
    """
    listed = {}
    with Path(table).open() as rows:
        for row in csv.DictReader(rows, delimiter="\t"):
            listed.setdefault(f"{row['repo'].replace('/', '+')}@{row['commit'][:7]}", []).append(row["path"])
    for name, files in listed.items():
        with tempfile.TemporaryDirectory() as scratch:
            for entry in Path(checkouts, name).resolve().iterdir():
                if entry.name not in ("runners", "workflows", "ci-matrix.yaml"):
                    Path(scratch, entry.name).symlink_to(entry)
            assert ci_matrix(scratch, "init").code == 0
            yield name, Path(scratch), files


def record_drivers(project, age):
    for file in project.glob("runners/*.yaml"):
        text = file.read_text().partition("driver:")[0]
        kind = text.partition("\nkind: ")[2].split()[0]
        file.write_text(text + (f"driver: {DRIVERS[age][kind]}\n" if kind in DRIVERS[age] else ""))
