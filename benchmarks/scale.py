"""Ten times the input: time, memory and output may each grow ten times, and no more."""

import tempfile
from pathlib import Path

from fleets import write_fleet
from measuring import CI_MATRIX, figure, finish, run

from ci_matrix.agent.record import dump_record
from tests.support.cli import write_files
from tests.support.records import night


def write_records(folder, cells):
    records = (
        night(n, "mismatch" if (n + cell) % 17 == 0 else "passed", job={"id": f"job{cell}"}, runner=f"r{cell}")
        for cell in range(cells)
        for n in range(30)
    )
    return write_files(
        folder, {f"records/{number}/record.json": dump_record(record) for number, record in enumerate(records)}
    )


CASES = {
    "render": (1000, "runners", write_fleet),
    "matrix": (1000, "runners", write_fleet),
    "check-firmware --all": (1000, "runners", write_fleet),
    "audit": (1000, "runners", lambda folder, size: write_fleet(folder, size, hand_written=True)),
    "report --records records --out site": (200, "cells", write_records),
}

for command, (size, unit, write) in CASES.items():
    results = []
    for each in (size, 10 * size):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as out:
            done = run(*CI_MATRIX, *command.split(), cwd=write(Path(folder), each), stdout=out)
            assert done.code in (0, 1)
            results.append((done.cpu, done.megabytes, out.seek(0, 2)))
    for what, small, large in zip(("CPU seconds", "MB", "bytes printed"), *results, strict=True):
        figure(
            f"{command.split()[0]}, {size:,} {unit} to ten times: {what}",
            large / small,
            11,
            f"{small:,.1f}, {large:,.1f}",
        )
finish()
