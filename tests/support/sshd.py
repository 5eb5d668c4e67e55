"""A real sshd on loopback, whose sessions have stand-ins for the vendor's tool on their PATH."""

import contextlib
import getpass
import os
import socket
import subprocess
import time
from pathlib import Path

from tests.support.machines import install_tools, path_with
from tests.support.tools import run, tool


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def listening(command, port, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options) as server:
        try:
            deadline = time.monotonic() + 30
            while True:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None and time.monotonic() < deadline, f"{command[0]} did not start"
                time.sleep(0.05)
            yield
        finally:
            server.kill()


@contextlib.contextmanager
def sshd(folder, tools):
    """Gives the destination, and the variables with which `ssh` reaches it without the user's own keys."""
    for key in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    port = free_port()
    settings = [
        *(f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/host", f"AuthorizedKeysFile {folder}/user.pub"),
        *(
            "StrictModes no",
            "PidFile none",
            "UsePAM no",
            f"SetEnv PATH={install_tools(folder / 'remote', tools)}:/usr/bin:/bin",
        ),
    ]
    (folder / "sshd_config").write_text("\n".join(settings))
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    options = f"-F /dev/null -i {folder}/user -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    env = {"PATH": path_with(folder, {"ssh": f'#!/bin/sh\nexec {tool("ssh")} {options} "$@"\n'})}
    with listening([tool("sshd"), "-D", "-f", folder / "sshd_config"], port):
        yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}", env
