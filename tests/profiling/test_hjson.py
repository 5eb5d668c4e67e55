"""The agent's small Hjson reader, against the library that DeepSpeed uses."""

import json

import hjson
from hypothesis import given
from hypothesis import strategies as st

from ci_matrix.agent.profiling.settings import parse_hjson

TEXTS = st.text("ab1 #/*:,{}[]-.e", max_size=8) | st.sampled_from(["true", "3 times", "1e3"])
SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))


@given(st.dictionaries(TEXTS, VALUES, max_size=4))
def test_it_reads_what_the_library_reads(document):
    commented = json.dumps(document, indent=1).replace("\n", " // a, b }\n /* ] */ ")
    for text in (hjson.dumps(document), json.dumps(document), commented):
        assert parse_hjson(text) == hjson.loads(text)
