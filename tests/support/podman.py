"""A Podman of the tests' own, and images made from what is on this machine, since none can be pulled."""

import contextlib
import fcntl
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

from tests.support.tools import OLDEST_PYTHON, TOOLS, run, tool

# Apart from the user's own images, because ours are named like the vendors'.
STORE = (TOOLS / "podman").resolve()  # Podman refuses a store that it reaches by a second path.
PROGRAMS = """awk base64 basename bash cat chmod cp cut date dirname env false find grep head id ln ls
    mkdir mktemp mv printenv realpath rm sed sh sleep sort tail tee timeout touch tr true uname wc"""

# crun refuses some virtual machines' cgroups, and the default limits can be above theirs.
CONFIGURATION = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
events_logger = "none"
"""
_UNUSED_PYTHON = re.compile(r"/(site-packages|ensurepip|idlelib|config-3[^/]*|test|tcl[^/]*|tk[^/]*)$|\.a$|libicu")


class Podman:
    def __init__(self, scratch):
        (scratch / "containers.conf").write_text(CONFIGURATION)
        self.address = f"unix://{scratch}/podman.sock"
        self.env = {**os.environ, "CONTAINERS_CONF": str(scratch / "containers.conf")}
        self.command = [tool("podman"), "--root", str(STORE / "images")]
        self.command += ["--runroot", f"{tempfile.gettempdir()}/ci-matrix-podman-{STORE.stat().st_ino}"]

    def __call__(self, *arguments):
        return run(*self.command, *arguments, env=self.env)

    def make_image(self, names, files):
        """Shell tools, Python 3.8, and {absolute path: text} as executable files."""
        base = "localhost/base:python"
        if base not in self("images", "--format", "{{.Repository}}:{{.Tag}}").split():
            with tempfile.NamedTemporaryFile(suffix=".tar") as archive:
                _write_base(archive.name)
                self("import", "--change", "ENV PATH=/usr/local/bin:/bin:/opt/python/bin", archive.name, base)
        with tempfile.TemporaryDirectory() as context:
            with tarfile.open(f"{context}/files.tar", "w") as tar:
                for path, text in {"/etc/passwd": "root:x:0:0::/root:/bin/sh\n", **files}.items():
                    entry = tarfile.TarInfo(path.lstrip("/"))
                    entry.size, entry.mode = len(text.encode()), 0o755
                    tar.addfile(entry, io.BytesIO(text.encode()))
            Path(context, "Containerfile").write_text(f"FROM {base}\nADD files.tar /\n")
            self("build", "--pull=never", "--layers=false", *(f"--tag={name}" for name in names), context)


@contextlib.contextmanager
def podman_service():
    """One at a time on this checkout: image names, and act's container names, are not ours to choose."""
    STORE.mkdir(exist_ok=True)
    with (STORE / "lock").open("w") as lock, tempfile.TemporaryDirectory(prefix="podman") as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        podman = Podman(Path(scratch))
        service = subprocess.Popen(
            [*podman.command, "system", "service", "-t", "300", podman.address],
            env=podman.env,
            stderr=subprocess.DEVNULL,
        )
        try:
            deadline = time.monotonic() + 60
            while not Path(scratch, "podman.sock").exists():
                assert service.poll() is None and time.monotonic() < deadline, "Podman's service did not start"
                time.sleep(0.05)
            yield podman
        finally:
            service.kill()
            service.wait()
            podman("rm", "--all", "--force", "--time", "0")
            podman("volume", "prune", "--force")
            podman("image", "prune", "--force")


def _write_base(archive):
    programs = {f"bin/{name}": shutil.which(name) for name in PROGRAMS.split()}
    libraries = set(re.findall(r"(/\S+) \(0x", run("ldd", *programs.values())))
    libc = next(Path(path).parent for path in libraries if "/libc.so" in path)
    libraries |= {
        str(libc / name) for name in ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")
    }
    with tarfile.open(archive, "w") as tar:
        for name, path in [*programs.items(), *zip(libraries, libraries, strict=True)]:
            tar.add(os.path.realpath(path), name)
        for folder in ("tmp", "root", "var/run"):
            entry = tarfile.TarInfo(folder)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            tar.addfile(entry)
        env = tarfile.TarInfo("usr/bin/env")
        env.type, env.linkname = tarfile.SYMTYPE, "/bin/env"
        tar.addfile(env)
        for part in ("bin/python", "bin/python3", "bin/python3.8", "lib"):
            source = OLDEST_PYTHON.parents[1] / part
            tar.add(source, f"opt/python/{part}", filter=lambda e: None if _UNUSED_PYTHON.search(e.name) else e)
