"""A script means what it means in bash. Each is judged on a runner whose driver stops at CUDA 12."""

import pytest

from tests.workflows.test_wheels import INDEX, NEW, OLD, audited, job, verdict

FILES = {
    "r.txt": OLD,
    "docs/r.txt": NEW,
    "ci/pin.sh": "pip install torch==${V:-2.8.0}",
    "ci/enter.sh": "cd docs\nV=2.11.0",
    "ci/beside.sh": 'HERE="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)"\npip install -r $HERE/../docs/r.txt',
    "version": "2.11.0\n",
}
PIN = "pip install torch==$V"


def each_script(*cases):
    return pytest.mark.parametrize(("script", "expected"), cases, ids=range(len(cases)))


def judged(folder, script):
    return verdict(audited(folder, job(script), FILES))


@each_script(
    ("(cd docs; ls)\npip install -r r.txt", "ok"),
    ("(cd docs; pip install -r r.txt)", "mismatch"),
    ("echo $(cd docs && ls) `cd docs`\npip install -r r.txt", "ok"),
    ("cd docs | cat\nls | cd docs\ncd docs &\npip install -r r.txt", "ok"),
    ("{ cd docs; } > log\npip install -r r.txt", "mismatch"),
    ("f() ( cd docs )\nf\npip install -r r.txt", "ok"),
    ("f() { cd docs; }\nf\npip install -r r.txt", "mismatch"),
    ("bash ci/enter.sh\npip install -r r.txt", "ok"),
    (". ci/enter.sh\npip install -r r.txt", "mismatch"),
    ("pushd docs; pushd ../ci; popd; popd\npip install -r r.txt", "ok"),
    ("cd docs; cd -\npip install -r r.txt", "ok"),
    ("cd docs || exit\npip install -r r.txt", "mismatch"),
    ("[ -d x ] && cd docs\npip install -r r.txt", "unknown"),
    ("cd ci && bash beside.sh", "mismatch"),
    ("cd ci; cd $(git rev-parse --show-toplevel)/docs; pip install -r r.txt", "mismatch"),
)
def test_the_folder_changes_only_in_its_own_shell(tmp_path, script, expected):
    assert judged(tmp_path, script) == expected


@each_script(
    (f"V=2.8.0; (V=2.11.0); X=$(V=2.11.0); true | V=2.11.0; {PIN}", "ok"),
    (f"V=2.8.0; V=2.11.0 make; {PIN}", "ok"),
    (f"V=2.8.0; V=2.11.0 {PIN}", "ok"),
    (f"V=2.8.0; f() {{ local V=2.11.0; }}; f; {PIN}", "ok"),
    (f"V=2.8.0; f() {{ V=2.11.0; }}; f; {PIN}", "mismatch"),
    (f"V=2.11.0; f() {{ [ -e x ] && local V; V=2.8.0; }}; f; {PIN}", "unknown"),
    (f"g() {{ {PIN}; }}; f() {{ local V=2.11.0; g; }}; V=2.8.0; f", "mismatch"),
    (f"(export PIP_INDEX_URL={INDEX}/cu126); pip install {NEW}", "mismatch"),
    (f"PIP_INDEX_URL={INDEX}/cu130; pip install {OLD}", "ok"),
    (f"set -a; PIP_INDEX_URL={INDEX}/cu126; pip install {NEW}", "ok"),
    (f"export PIP_INDEX_URL={INDEX}/cu126; unset PIP_INDEX_URL; pip install {NEW}", "mismatch"),
    ("V=2.11.0; bash ci/pin.sh", "ok"),
    ("V=2.11.0; export V; bash ci/pin.sh", "mismatch"),
    (f"V=2.11.0; read -r V < other; {PIN}", "unknown"),
    (f"V=2.11.0; if lspci; then V=2.8.0; fi; {PIN}", "unknown"),
    (f"if lspci; then V=2.11.0; else V=2.11.0; fi; {PIN}", "mismatch"),
    (f"(. a/bin/activate; pip install {NEW}); . b/bin/activate; pip install {OLD}", "mismatch"),
)
def test_a_variable_is_seen_only_where_bash_shows_it(tmp_path, script, expected):
    assert judged(tmp_path, script) == expected


@each_script(
    ('eval "$(cat other)"', "unknown"),
    ("export $(grep -v '^#' other)", "unknown"),
    ("source ci/generated.sh", "unknown"),
    ("declare -n R=V; R=2.8.0", "unknown"),
    ("f() { local -n out=$1; out=2.8.0; }; f V", "unknown"),
    ("(( V = 2 ))", "unknown"),
    (": $((V++))", "unknown"),
    ("N=$((V + 1)); (( V >= 2 ))", "mismatch"),
    ('eval "$(conda shell.bash hook)"', "mismatch"),
    ('eval "echo $OTHER"', "mismatch"),
    ("source /opt/intel/oneapi/setvars.sh; . ~/.bashrc; . $CONDA/etc/profile.d/conda.sh", "mismatch"),
    ("source .venv/bin/activate", "mismatch"),
    ("(source ci/generated.sh)", "mismatch"),
)
def test_a_variable_that_may_have_been_changed_is_unknown(tmp_path, script, expected):
    assert judged(tmp_path, f"V=2.11.0\n{script}\n{PIN}") == expected


def test_an_unknown_version_may_replace_a_known_one(tmp_path):
    assert judged(tmp_path, f"pip install {NEW}\npip install torch==$(cat other)") == "unknown"


@pytest.mark.parametrize(
    "setting",
    [
        "W=2.11.0+cpu; V=${W%%+*}",
        "W=v2.11.0; V=${W#v}",
        "W=2_11_0; V=${W//_/.}",
        "W=2.11.0.dev; V=${W:0:6}",
        "A=(2.8.0 2.11.0); V=${A[1]}",
        ': "${V:=2.11.0}"',
        "V=2.$((8 + 3)).0",
        "A=12 B=8; V=2.8.0; if (( (A * 10 + $B) >= 1 << 7 )); then V=2.11.0; fi",
        "W=v2.11.0; V=${W: -6}",
        "V=$(< version)",
        "V=$(cat version | tr -d ' ')",
        "f() { echo 2.11.0; }; V=$(f)",
        "set -eo pipefail -- a 2.11.0; shift; V=$1",
        "echo {\U0001f680 über; V=2.11.0",
        "true\n\\ls\nV=2.11.0",
    ],
)
def test_a_value_is_worked_out(tmp_path, setting):
    assert judged(tmp_path, f"{setting}\n{PIN}") == "mismatch"


@each_script(
    (f"(( n = 1 << 2 ))\necho $(( n << n ))\npip install {NEW}", "mismatch"),
    (f"grep a <<< b\necho '<<EOF' # <<EOF\npip install {NEW}", "mismatch"),
    (f"pip install {OLD}\ncat <<-'END-OF-TEXT'\n\tpip install {NEW}\n\tEND-OF-TEXT", "ok"),
    (f"bash <<'EOF'\nV=2.11.0\n{PIN}\nEOF", "mismatch"),
    (f"V=2.8.0\nbash <<EOF\n  V=2.11.0\n  {PIN}\nEOF", "ok"),
    (f"cat <<EOF | sudo sh -e\npip install {NEW}\nEOF", "mismatch"),
    (f"cat <<EOF > new.txt && pip install -r new.txt\n{NEW}\nEOF", "mismatch"),
    (f"echo {NEW} > new.txt; echo numpy >> new.txt; pip install -r new.txt", "mismatch"),
    (f"[ -e x ] && echo {NEW} > r.txt; pip install -r r.txt", "unknown"),
    ("cp docs/r.txt . && pip install -r r.txt", "mismatch"),
    (f"pip install > log {NEW} 2>&1", "mismatch"),
    ("pip install torch==2.11\\\n.0", "mismatch"),
    (f"if a; then echo {NEW} > n; else echo {NEW} > n; fi; pip install $(cat n)", "mismatch"),
    (f"if a; then echo {OLD} > n; else echo {NEW} > n; fi; pip install $(cat n)", "unknown"),
    (f"[ -e x ] && pip config set global.index-url {INDEX}/cu126; pip install {NEW}", "warn"),
    (f"echo {NEW} | uv pip install -r -", "mismatch"),
    (f"LOG=$(pip install {NEW})", "mismatch"),
    (f"pip install {OLD}; echo '$(pip install {NEW})'", "ok"),
)
def test_redirections_and_substitutions(tmp_path, script, expected):
    assert judged(tmp_path, script) == expected


@each_script(
    (f"pip install {OLD}; false && pip install {NEW}; true || pip install {NEW}", "ok"),
    (f"false || pip install {NEW}", "mismatch"),
    (f"! true || pip install {NEW}", "mismatch"),
    (f"N=13; if (( N >= 13 )); then pip install {NEW}; fi", "mismatch"),
    (f'N=12; if [ "$N" -ge 13 -a -n "$N" ]; then pip install {NEW}; else pip install {OLD}; fi', "ok"),
    (
        f'C=cu130; if [[ $C == "cu13*" ]]; then pip install {NEW}; elif [[ $C == cu* ]]; then pip install {OLD}; fi',
        "ok",
    ),
    (f"case a in a) ;& b) pip install {NEW};; esac", "unknown"),
    (f"case $X in a) pip install {NEW};; esac", "warn"),
    (f"f() {{ return 1; }}; pip install {OLD}; if f; then pip install {NEW}; fi", "ok"),
    (f"f() {{ [ -e x ] || return 1; }}; f && pip install {NEW}", "warn"),
    (f"(exit 0); pip install {NEW}", "mismatch"),
    (f"pip install {OLD}; exit; pip install {NEW}", "ok"),
    (f"pip install {OLD}; exit 1; pip install {NEW}", "ok"),
    (f"die() {{ exit 1; }}; pip install {OLD}; die; pip install {NEW}", "ok"),
    (f'[ -n "${{TOKEN:-}}" ] || exit 1; pip install {NEW}', "mismatch"),
    (f"python -c 'import torch' && exit 0; pip install {NEW}", "warn"),
    (f"[ -e x ] || {{ echo no; exit 1; }}; pip install {NEW}", "mismatch"),
    (f"if lspci; then f() {{ :; }}; else f() {{ pip install {NEW}; }}; fi; f", "warn"),
    (f"for V in 2.8.0 2.11.0; do {PIN}; break; done", "ok"),
    (f"for V in 2.8.0 2.11.0; do [ $V = 2.11.0 ] && continue; {PIN}; done", "ok"),
    (f"pip install {OLD}; while false; do pip install {NEW}; done", "ok"),
    (f"while read -r line; do pip install {NEW}; done < list", "warn"),
    (f"for a in 1; do for b in 1; do break 2; done; pip install {NEW}; done", "warn"),
    (f"pip install {OLD}; exec make; pip install {NEW}", "ok"),
    ("for ((i = 0; i < 11; i++)); do continue; done; pip install torch==2.$i.0", "unknown"),
    (f"for V in 2.8.0 2.11.0 2.7.0; do [ $V = 2.11.0 ] && break; done; {PIN}", "mismatch"),
    (f"until pip install -U {NEW}; do sleep 1; done", "mismatch"),
    (f"for ((i = 0; i < 3; i++)); do if pip install -U {NEW}; then break; fi; done", "mismatch"),
)
def test_conditions_and_loops(tmp_path, script, expected):
    assert judged(tmp_path, script) == expected


@pytest.mark.parametrize(
    "steps",
    [
        [f"if true; then pip install {NEW}"],
        [f"pip install {NEW}\necho 'open"],
        [f"pip install {NEW}; done"],
        [f"pip install {NEW}", f"(( pip install {OLD}"],
        ["docker run --gpus all nvidia/cuda:13.0.0-base true\n)"],
    ],
    ids=range(5),
)
def test_a_script_that_is_not_understood_only_warns(tmp_path, steps):
    report = audited(tmp_path, job(*steps))
    assert verdict(report) == "warn"
    assert any(finding["message"].count("was not understood") for finding in report["findings"])


def test_a_broken_script_that_installs_nothing_leaves_the_others_sure(tmp_path):
    assert verdict(audited(tmp_path, job(f"pip install {NEW}", "echo 'open"))) == "mismatch"


def test_an_expression_is_one_word_whatever_it_holds(tmp_path):
    script = f"echo ${{{{ contains(github.ref, ')\"#') && 'a;b' || '<<c' }}}}\npip install {NEW}"
    assert judged(tmp_path, script) == "mismatch"
