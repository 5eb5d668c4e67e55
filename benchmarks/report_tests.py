"""The fleet page for 200 cells of 5,000 tests over 30 nights, from zipped records, against only parsing those.

It is the hard case: no two cells share a test, each night adds one, a fifth are skipped, and the commit is always new.
Give a folder to keep the records and the page in it.
"""

import json
import random
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from measuring import CI_MATRIX, figure, finish, run

from ci_matrix.agent.record import RECORD_FILE, dump_record
from tests.support.records import night

CELLS, TESTS, NIGHTS = 200, 5000, 30


def outcomes(cell, number, luck):
    """Every tenth cell has a flaky test, every 25th one that broke, and in the first all tests fail at the end."""
    ids = [f"tests/part_{cell}/test_kernel_{n // 40}.py::test_attention[fp16-{n * 37}]" for n in range(TESTS + number)]
    failed = [ids[1]] if cell % 10 == 0 and luck.random() < 0.3 else []
    failed += [ids[2], ids[3]] if cell % 25 == 5 and number >= NIGHTS - 1 - cell // 25 else []
    failed += ids if cell == 0 and number >= NIGHTS - 2 else []
    tables = {"failed": dict.fromkeys(failed, 1.5), "skipped": {}, "passed": {}}
    for place, test in enumerate(ids):
        if test not in tables["failed"]:
            tables["skipped" if place % 5 == 4 else "passed"][test] = round(luck.random() * 9, 3)
    return tables


def write_records(folder):
    luck = random.Random(1)
    for cell in range(CELLS):
        for number in range(NIGHTS):
            tests = outcomes(cell, number, luck)
            job = {"matrix": {"shard": str(cell)}, "commit": f"{number:02}" * 20}
            facts = {"runner": f"gaudi-{cell % 8}", "metrics": {"latency_ms": 40 + luck.random()}}
            record = night(number, "failed" if tests["failed"] else "passed", job=job, **facts)
            with zipfile.ZipFile(
                folder / f"{cell}-{number}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1
            ) as archive:
                archive.writestr(RECORD_FILE, json.dumps({**json.loads(dump_record(record)), "tests": tests}))


def parse_all(folder):
    began = time.perf_counter()
    for path in folder.iterdir():
        with zipfile.ZipFile(path) as archive:
            json.loads(archive.read(RECORD_FILE))
    return time.perf_counter() - began


with tempfile.TemporaryDirectory() as temporary:
    top = Path(sys.argv[1] if sys.argv[1:] else temporary)
    if not (top / "records").exists():
        (top / "records").mkdir(parents=True)
        write_records(top / "records")
    floor = parse_all(top / "records")
    page = run(*CI_MATRIX, "report", "--records", "records", "--out", "site", cwd=top)
    text = (top / "site/index.html").read_text()
    assert page.code == 0 and "test_attention[fp16-74]" in text
    figure("seconds", page.seconds, 60, f"{page.seconds / floor:.1f} times those for parsing the records")
    figure("megabytes of memory", page.megabytes, 500)
    figure("megabytes of the page", len(text) / 1e6)
finish()
