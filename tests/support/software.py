"""Stand-ins for what is installed on a runner: wheels' metadata, and a compiled libcuda. Runs on Python 3.8."""

import functools
import subprocess
import tempfile
import venv
from pathlib import Path


def virtual_environment(home):
    """Makes a real one, and gives its folder of packages."""
    venv.create(home, symlinks=True)
    return next(home.glob("lib/python*/site-packages"))


def install(folder, *distributions):
    for distribution in distributions:
        (folder / f"{distribution}.dist-info").mkdir(parents=True)
    return folder


def install_torch(folder, version, *, from_pypi=False, **facts):
    """Importing it fails. PyPI's has no local version in its metadata."""
    install(folder, f"torch-{version.partition('+')[0] if from_pypi else version}")
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    lines = (f"{name}: Optional[str] = {facts.get(name)!r}\n" for name in ("cuda", "hip", "rocm", "xpu"))
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}\ndebug = False\n{''.join(lines)}")
    return folder


def libcuda(folder, *, error=0, version=12040, devices=8, capability="9.0"):
    """Puts the library in `folder`, or changes its answers. Gives the folder, for LD_LIBRARY_PATH."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "libcuda.so.1").write_bytes(_compiled())
    (folder / "answers").write_text(f"{error} {version} {devices} {capability}")
    return str(folder)


@functools.lru_cache(maxsize=1)
def _compiled():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", f"{folder}/library", str(source), "-ldl"], check=True)
        return Path(folder, "library").read_bytes()
