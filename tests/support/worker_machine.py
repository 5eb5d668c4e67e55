"""The machine of one job, which worker.py starts in new namespaces: Runner.Listener's part, and a Docker engine."""

import contextlib
import fcntl
import io
import json
import os
import pickle
import re
import shutil
import socket
import struct
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from tests.support.tools import TOOLS, run
from tests.support.worker import INSTALLED, USER, JobRun
from tests.support.worker_service import Service, job_message

_NEW_JOB, _CANCEL = 1, 2  # the runner's MessageType
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_SOCKET = Path("/var/run/docker.sock")
_CONCLUSIONS = {"succeeded": "success", "failed": "failure", "canceled": "cancelled"}
_DOCKER_PARTS = TOOLS / "debian/docker"
_ENGINE_PROGRAMS = ("dockerd", "containerd", "containerd-shim-runc-v2")
# It sets up no network, and keeps all its files in this machine's own /run.
_ENGINE_SETTINGS = {
    **dict.fromkeys(("iptables", "ip6tables", "ip-forward", "ip-masq"), False),
    "bridge": "none",
    "containerd": "/run/containerd/containerd.sock",
    "data-root": "/run/store",
    "deprecated-key-path": "/run/engine/key.json",
    "storage-driver": "vfs",
    "log-level": "error",
}
_CONTAINERD_SETTINGS = """
version = 2
root = "/run/containerd-store"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
debug.level = "error"
"""

# The real client, less what needs a registry, a bridge or an accelerator.
_DOCKER = """#!/bin/bash -p
case $1 in pull | network) exit 0 ;; create | run) ;; *) exec {client} "$@" ;; esac
words=("$1" --network host --pull never --volume /usr:/opt/host:ro)
while shift && [ $# -gt 0 ]; do
  case $1 in
  --network | --gpus | --runtime | --device) shift ;;
  --network=* | --net=* | --gpus=* | --runtime=* | --device=*) ;;
  *) words+=("$1") ;;
  esac
done
exec {client} "${{words[@]}}"
"""


def main(runner, workflow, job, contexts, images, actions, cancel_at, limit, real_node):
    _prepare(runner, real_node)
    service = Service(actions)
    with _engine(runner, images) if images else contextlib.nullcontext():
        message = json.dumps(job_message(workflow, job, contexts, service.url))
        is_late = _work(runner, message, cancel_at, time.monotonic() + limit)
        left_running = list(_left_running())
    log = re.sub(r"(?m)^\ufeff?\S+Z ", "", service.blobs["JobLogs"].decode(errors="replace"))
    assert not is_late, f"the job was cancelled at its limit of {limit} s:\n{log}"
    assert service.outcome, "".join(path.read_text()[-4000:] for path in runner.folder.glob("_diag/Worker_*"))
    steps, conclusion = service.outcome["stepResults"], _conclusion(service.outcome)
    return JobRun(
        code=int(conclusion != "success"),
        log=log,
        jobs={job: conclusion},
        steps={step["name"]: _conclusion(step) for step in steps},
        summary=service.blobs["StepSummary"].decode(),
        conclusion=conclusion,
        annotations=[note for owner in (*steps, service.outcome) for note in owner.get("annotations", ())],
        left_running=[*left_running, *re.findall(r"Terminate orphan process: pid \S+ \((.*)\)", log)],
    )


def _conclusion(result):
    return _CONCLUSIONS.get(result["conclusion"], result["conclusion"])


def _prepare(runner, real_node):
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    for folder in ("/run", "/dev/shm"):  # where Docker's socket and state are
        run("mount", "-t", "tmpfs", "tmpfs", folder)
    node = runner.folder / "externals/node20/bin/node"
    node.parent.mkdir(parents=True, exist_ok=True)
    node.touch()
    # What an earlier job's container left stays root's.
    own = [runner.folder / "_work", runner.folder / "_work/_stand-ins"]
    run("chown", USER, runner.folder, own[0])
    run("chown", "-R", USER, own[1], *(path for path in runner.folder.iterdir() if path != own[0]))
    run("mount", "--bind", "-r", real_node, node)
    run("mount", "--bind", "-r", INSTALLED / "lib/actions-runner/bin", runner.folder / "bin")
    for name, folder in runner.mounts.items():
        Path("/run", name).mkdir()
        run("mount", "--bind", "-r", folder, f"/run/{name}")


def _work(runner, message, cancel_at, deadline):
    """Says whether the job had to be cancelled at the deadline."""
    settings = runner.folder / ".env"
    lines = settings.read_text().splitlines() if settings.exists() else []
    environ = {
        "PATH": f"{runner.tools}:/run/engine:/usr/bin:/bin",
        "HOME": str(runner.folder),
        "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1",
        "DOTNET_SYSTEM_GLOBALIZATION_PREDEFINED_CULTURES_ONLY": "false",
        "DOTNET_TieredPGO": "0",
        **dict(line.split("=", 1) for line in lines if "=" in line),
    }
    (inbox, to_worker), (_, outbox) = os.pipe(), os.pipe()
    for end in (inbox, outbox):
        os.fchown(end, USER, USER)
    worker = subprocess.Popen(
        [runner.folder / "bin/Runner.Worker", "spawnclient", str(inbox), str(outbox)],
        pass_fds=(inbox, outbox),
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        cwd=runner.folder,
        env=environ,
        user=USER,
        group=USER,
        extra_groups=[],
    )
    with os.fdopen(to_worker, "wb") as channel:
        _send(channel, _NEW_JOB, message)
        while worker.poll() is None:
            is_late = time.monotonic() > deadline
            if is_late or (cancel_at and (runner.workspace / cancel_at).exists()):
                _send(channel, _CANCEL, "")
                worker.wait(90)
                return is_late
            time.sleep(0.05)
    return False


def _send(channel, kind, text):
    body = text.encode("utf-16-le")
    channel.write(struct.pack("<ii", kind, len(body)) + body)
    channel.flush()


def _left_running():
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_text().split("\0")
            if words[0] and process.name != str(os.getpid()) and Path(words[0]).name not in _ENGINE_PROGRAMS:
                yield " ".join(words).strip()


@contextlib.contextmanager
def _engine(runner, images):
    """Docker's own engine and client. Its store is in memory, and ends with the job."""
    folder = Path("/run/engine")
    (folder / "real").mkdir(parents=True)
    client = shutil.copy(_DOCKER_PARTS / "usr/bin/docker", folder / "real")
    (folder / "docker").write_text(_DOCKER.format(client=client))
    (folder / "docker").chmod(0o755)
    (folder / "daemon.json").write_text(json.dumps(_ENGINE_SETTINGS))
    os.environ["DOCKER_HOST"] = f"unix://{_SOCKET}"
    environ = {
        "PATH": f"{_DOCKER_PARTS}/usr/bin:{_DOCKER_PARTS}/usr/sbin:/usr/sbin:/usr/bin",
        "LD_LIBRARY_PATH": str(next(_DOCKER_PARTS.glob("lib/*-linux-gnu"))),
    }
    (folder / "containerd.toml").write_text(_CONTAINERD_SETTINGS)
    subprocess.Popen(["containerd", "--config", folder / "containerd.toml"], env=environ, stdout=sys.stderr)
    engine = subprocess.Popen(["dockerd", "--config-file", folder / "daemon.json"], env=environ, stdout=sys.stderr)
    try:
        deadline = time.monotonic() + 90
        while subprocess.run([client, "version"], capture_output=True).returncode:
            assert engine.poll() is None and time.monotonic() < deadline, "Docker's engine did not start"
            time.sleep(0.1)
        _SOCKET.chmod(0o666)
        tools = {f"/usr/local/bin/{path.name}": path.read_text() for path in runner.tools.iterdir()}
        for reference, image in images.items():
            _write_layer(folder / "layer.tar", image.python, {**tools, **image.files})
            variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", **image.env}
            changes = [f"--change=ENV {name}={value}" for name, value in variables.items()]
            run(client, "import", *changes, folder / "layer.tar", reference)
        yield
    finally:
        # Their control groups would outlive the namespaces.
        if engine.poll() is None and (containers := run(client, "ps", "--all", "--quiet").split()):
            subprocess.run([client, "rm", "--force", *containers], capture_output=True, timeout=120)


def _write_layer(archive, python, files):
    """Links into this machine's /usr, which is mounted at /opt/host, so that an image is made in a moment."""
    programs = [path.name for path in Path("/usr/bin").iterdir() if python or not path.name.startswith("python")]
    links = {f"usr/bin/{name}": f"/opt/host/bin/{name}" for name in programs}
    links |= {f"usr/{name}": f"/opt/host/{name}" for name in ("lib", "lib64", "sbin", "share")}
    links |= {name: f"usr/{name}" for name in ("bin", "lib", "lib64", "sbin")}
    links |= {str(path)[1:]: str(path.readlink()) for path in Path("/etc/alternatives").iterdir() if path.is_symlink()}
    with tarfile.open(archive, "w") as tar:

        def add(name, data=b"", **properties):
            entry = tarfile.TarInfo(name.lstrip("/"))
            for key, value in {"size": len(data), "mode": 0o755, **properties}.items():
                setattr(entry, key, value)
            tar.addfile(entry, io.BytesIO(data))

        files = {"/etc/passwd": "root:x:0:0::/root:/bin/sh\n", **files}
        # The engine would make a folder that is not listed for root alone.
        for folder in sorted({parent for name in (*links, *files) for parent in Path("/", name).parents[:-1]}):
            add(str(folder), type=tarfile.DIRTYPE)
        add("tmp", type=tarfile.DIRTYPE, mode=0o1777)
        for name, target in links.items():
            add(name, type=tarfile.SYMTYPE, linkname=target)
        for name, text in files.items():
            add(name, text.encode())


if __name__ == "__main__":
    pickle.dump(main(**pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
