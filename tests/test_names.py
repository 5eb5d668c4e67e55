"""Each idea has one type and one name, so that a search for a name finds one thing."""

import ast
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "ci_matrix"


def test_no_two_modules_define_a_type_of_the_same_name():
    homes = defaultdict(list)
    for path in SOURCE.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path.relative_to(SOURCE).as_posix())
    assert homes["Finding"] == ["core/findings.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
