"""Output that a C or Python program holds in its own buffer."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ci_matrix.agent.guard.hidden_output import StdoutBuffers
from ci_matrix.agent.guard.procfs import Process
from tests.support.programs import environment, guarded, python

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    if (count > 1) {
        for (int turn = 0; turn != atoi(words[2]); turn++) { printf(words[1], turn); usleep(250000); }
        return 0;
    }
    for (int letter; (letter = getchar()) != EOF;)
        letter == '!' ? fflush(stdout) : letter == '?' ? write(2, "?", 1) : putchar(letter);
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "solver"
    subprocess.run(["cc", "-x", "c", "-o", path, "-"], input=SOURCE, text=True, check=True)
    return str(path)


@pytest.mark.system
def test_each_look_gives_what_the_buffer_has_gained_and_no_piece_of_a_flushed_line(program):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    buffers = StdoutBuffers()
    with subprocess.Popen([program], bufsize=0, **pipes) as child:

        def after(text, **facts):
            child.stdin.write(text + b"?")
            child.stderr.read(1)
            process = Process(child.pid, name="solver", state="S")._replace(**facts)
            return [change.text for change in buffers.changes([process])]

        assert after(b"step 1\n") == [b"step 1\n"]
        assert after(b"") == []
        assert after(b"step 2\nst") == [b"step 2\nst"]
        assert after(b"!ep 3\nstep 4\n", written=16) == [b"step 4\n"]
        assert after(b"step 5\n", state="D") == []
    assert list(buffers.changes([Process(child.pid, name="solver", state="S")])) == []


@pytest.mark.system
def test_an_idle_program_is_judged_by_the_lines_that_it_has_not_flushed(tmp_path, program):
    scripts = [
        f"{program} 'iteration %d\n' 20",
        f"{program} 'iteration %d\n' 20 >solver.log",
        f"{program} 'still waiting after %d seconds\n' -1",
        f"{program} '' -1",
    ]

    def run(script):
        folder = tmp_path / str(scripts.index(script))
        folder.mkdir()
        return guarded(folder, ["sh", "-c", script], "--busy-timeout", "4s")

    with ThreadPoolExecutor(4) as pool:
        shown, logged, repeating, silent = pool.map(run, scripts)
    assert (shown.code, logged.code) == (0, 0), shown.err + logged.err
    assert repeating.code == 124 and "only repeats itself" in repeating.err
    assert silent.code == 124 and "solver keeps waking" in silent.err


def test_each_look_gives_what_python_has_printed_since():
    echo = "import os, sys\nfor line in sys.stdin: print(line.strip(), 'done'); os.write(2, b'?')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    buffers = StdoutBuffers()
    with subprocess.Popen([sys.executable, "-c", echo], bufsize=0, env=environment(LANG="C.UTF-8"), **pipes) as child:
        for text in ("a", "request 2 of 16", "caf\u00e9"):
            child.stdin.write(f"{text}\n".encode())
            child.stderr.read(1)
            changes = buffers.changes([Process(child.pid, name="python", state="S")])
            assert [change.text.decode() for change in changes] == [f"{text} done\n"]
        child.kill()


def test_an_idle_python_whose_new_lines_stay_in_its_buffer_outlasts_the_busy_limit(tmp_path):
    program = python(tmp_path, "for i in ticks(28): print(f'request {i + 1}/28')")
    run = guarded(tmp_path, program, "--busy-timeout", "4s")
    assert (run.code, run.out.count("\n")) == (0, 28), run.err
