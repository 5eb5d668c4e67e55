from tests.workflows.test_wheels import NEW, audited, verdict  # noqa: F401  # MOVED
