import pytest

from ci_matrix.core.labels import is_github_hosted


@pytest.mark.parametrize(
    ("labels", "runner_name", "is_hosted"),
    [
        (["ubuntu-latest"], "", True),
        (["Ubuntu-24.04-ARM"], "", True),
        (["ubuntu-gpu"], "", False),
        (["ubuntu-22.04", "gpu"], "", False),
        ([], "", False),
        (["ubuntu-22.04"], "our-box", False),
        (["big"], "GitHub Actions 12", True),
    ],
)
def test_a_runners_name_settles_whose_it_is_and_else_its_labels_do(labels, runner_name, is_hosted):
    assert is_github_hosted(labels, runner_name) is is_hosted
