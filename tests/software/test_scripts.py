"""A script that a shell would refuse must not stop the reading of its job."""

import random

from ci_matrix.software.scripts import ScriptReader

WORDS = (
    'f() { } g() ( ) f g while do done $# $1 "$@" shift 2 return exit if then else fi case in esac ;; ; && || | \n \n'
    " \n eval retry pip uv run -r -e . -Ur function cd bash x.sh source docker build [[ ]] echo > <<E E"
)


def test_the_step_after_any_script_is_still_read():
    chance = random.Random(1)
    for _ in range(1500):
        script, file = (" ".join(chance.choices(WORDS.split(" "), k=chance.randint(1, 40))) for _ in range(2))
        reader = ScriptReader(lambda _, text=file: text)
        reader.read(script, {})
        reader.read("pip install torch==2.8.0", {})
        assert reader.installs[-1].version == "2.8.0", (script, file)
