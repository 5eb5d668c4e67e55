"""Job logs in GitHub's format."""

from datetime import datetime, timedelta

FAILURE = "##[error]Process completed with exit code 1."
CANCEL = "##[error]The operation was canceled."
CLEAN_UP = "Post job cleanup.\nCleaning up orphan processes"


def step(script, output=""):
    """The runner's echo of a `run:` step, and what the step then printed."""
    lines = script.split("\n")
    echo = "".join(f"\x1b[36;1m{line}\x1b[0m\n" for line in lines)
    return f"##[group]Run {lines[0]}\n{echo}shell: /usr/bin/bash -e {{0}}\n##[endgroup]\n{output}".rstrip("\n")


def job_container(image, *services):
    """What the runner prints as it starts a job's container, and those of its services."""
    parts = []
    for title, name, start in [
        ("job container", image, f'--entrypoint "tail" {image} "-f" "/dev/null"'),
        *((f"service-{number} service container", each, each) for number, each in enumerate(services)),
    ]:
        parts += [
            f"##[group]Starting {title}",
            f"##[command]/usr/bin/docker pull {name}",
            f"Status: Downloaded newer image for {name}",
            f'##[command]/usr/bin/docker create --name 1f2e --label 9a8b -e "HOME=/github/home" {start}',
            "##[endgroup]",
        ]
    return "\n".join(parts)


def stamped(*parts):
    """Text is stamped line by line, a second apart. A timedelta is a silence."""
    now, lines = datetime(2026, 3, 4, 0, 23), []
    for part in parts:
        if isinstance(part, timedelta):
            now += part
            continue
        for line in part.split("\n"):
            now += timedelta(seconds=1)
            lines.append(f"{now.isoformat()}.1234567Z {line}\n")
    return "".join(lines).encode("utf-8-sig")


def red(output):
    return stamped(step("pytest tests", output), FAILURE, CLEAN_UP)


def green(output):
    return stamped(step("pytest tests", output), CLEAN_UP)
