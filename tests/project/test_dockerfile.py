import pytest

from ci_matrix.project.dockerfile import base_image


@pytest.mark.parametrize(
    ("text", "base"),
    [
        ('ARG V="1.20"\nARG B=r/${V}.0\nFROM --platform=linux/amd64 $B AS a\nFROM tools AS b\nfrom A\n', "r/1.20.0"),
        ("ARG V\nFROM r:${V:-12.4}\nRUN <<EOF\nFROM no\nEOF\n", "r:12.4"),
        ("ARG V\nFROM \\\n  # why\n  r:${V}\n", "r:${V}"),
        ("FROM one\nARG V=2\nFROM r:$V\n", "r:$V"),
        ("# FROM nothing\n", None),
    ],
)
def test_a_dockerfiles_final_base(text, base):
    assert base_image(text) == base
