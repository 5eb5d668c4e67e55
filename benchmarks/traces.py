"""`traces` on 1,024 ranks, and on a compile log of 1 GB."""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

from measuring import figure, finish, run

# It counts the traces that are opened. tlparse is another's program, and is left out.
COUNTING = """
import os, sys
from ci_matrix.cli.main import main
from ci_matrix.agent.profiling import compile_logs
compile_logs.tlparse_program = lambda: None
sys.addaudithook(lambda event, args: event == "open" and "_trace.json" in str(args[0]) and os.write(1, b"OPENED\\n"))
main()
"""


def traces(folder):
    with tempfile.TemporaryFile("w+") as out:
        done = run(sys.executable, "-c", COUNTING, "traces", folder, stdout=out)
        out.seek(0)
        return done, out.read()


def record(name, graph):
    head = json.dumps({"artifact": {"name": name}, "has_payload": hashlib.md5(graph.encode()).hexdigest()})
    return f"V0524 12:48:48.170000 1234 file.py:689] {head}\n" + "".join(f"\t{line}\n" for line in graph.split("\n"))


with tempfile.TemporaryDirectory() as name:
    Path(name, "iteration_10").mkdir()
    for rank in range(1024):
        with Path(name, f"iteration_10/rank{rank}_trace.json.gz").open("wb") as file:
            file.truncate(100_000_000)
    done, out = traces(name)
    assert out.count("trace iteration 10 rank") == 1024
    figure("1,024 ranks: traces opened", out.count("OPENED"), 0, f"{done.seconds:.2f} s")

with tempfile.TemporaryDirectory() as name:
    graph = "\n".join(
        f'    add_{n}: "f32[8, 4096]" = torch.ops.aten.add.Tensor(mul_{n}, arg_{n});  mul_{n} = None'
        for n in range(5000)
    )
    block = (
        record("before_dce", graph)
        + record("after_dce", graph.replace("add_7:", "sub_7:"))
        + record("inductor_output_code", graph) * 10
    )
    log = Path(name, "dedicated_log_torch_trace_rank_0_x.log")
    with log.open("w") as file:
        file.writelines([block] * (10**9 // len(block) + 1))
    floor = run("grep", "-c", "before_", log, stdout=tempfile.TemporaryFile())  # noqa: SIM115
    done, out = traces(name)
    assert out.count("changed the graph") == 10**9 // len(block) + 1
    figure("a compile log of 1 GB, MB", done.megabytes, 200, f"{done.seconds:.1f} s; grep takes {floor.seconds:.1f} s")
finish()
