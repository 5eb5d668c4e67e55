"""Starts the plug-in in a pytest process: gives the job its variables back, and chooses the process's part."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
import time
from pathlib import Path
from typing import Generator, Mapping

import pytest

from .journal import JOURNAL_VARIABLE, SETTINGS_VARIABLE, Journal, PluginSettings
from .keeper import Keeper, obstacle
from .recorder import Recorder, Tester
from .replay import Replay
from .workers import Controller, Worker

_OUR_VARIABLES = ("PYTHONPATH", SETTINGS_VARIABLE, JOURNAL_VARIABLE)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_cmdline_parse(pluginmanager: pytest.PytestPluginManager) -> Generator[None, None, None]:
    """Joins the session before other plug-ins are loaded. A pytest that a test runs finds no settings."""
    settings = _read_settings()
    if settings:
        config = pluginmanager.get_plugin("pytestconfig")
        assert isinstance(config, pytest.Config)
        ours = {name: os.environ[name] for name in _OUR_VARIABLES if name in os.environ}
        _hide_variables(settings)
        config.add_cleanup(functools.partial(os.environ.update, ours))  # the program may call pytest again
        with contextlib.suppress(OSError):  # the guard then says that pytest ran without the plug-in
            _join(config, settings, ours)
    yield


def _read_settings() -> PluginSettings | None:
    """Returns the guard's settings, unless it has ended, or pids mean other processes here, as in a container."""
    with contextlib.suppress(KeyError, OSError, TypeError, ValueError):
        settings = PluginSettings(**json.loads(Path(os.environ[SETTINGS_VARIABLE]).read_bytes()))
        if settings.pid_namespace == os.readlink("/proc/self/ns/pid"):
            return settings
    return None


def _hide_variables(settings: PluginSettings) -> None:
    """Makes the variables what they would have been without the plug-in, for the tests and all that they start."""
    os.environ.pop(SETTINGS_VARIABLE)
    os.environ.pop(JOURNAL_VARIABLE, None)
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    ours = settings.site_folder
    own = ["" if entry == f"{ours}/." else entry for entry in entries if entry != ours]  # see sitecustomize.py
    os.environ["PYTHONPATH"] = os.pathsep.join(own)
    if not os.environ["PYTHONPATH"] and not settings.had_python_path:
        del os.environ["PYTHONPATH"]


def _join(config: pytest.Config, settings: PluginSettings, ours: Mapping[str, str]) -> None:
    """Registers the hooks of an xdist worker, or starts a session and registers those of its tester."""
    if JOURNAL_VARIABLE in ours:
        if "PYTEST_XDIST_WORKER" in os.environ:  # and not something else that the controller runs
            journal = Journal(ours[JOURNAL_VARIABLE])
            config.add_cleanup(journal.close)
            config.pluginmanager.register(Worker(config, journal, settings))
        return
    Path(settings.journals).mkdir(mode=0o700, parents=True, exist_ok=True)
    journal = Journal(f"{settings.journals}/{os.urandom(8).hex()}.journal")
    config.add_cleanup(journal.close)
    reason, keeper = obstacle(settings, os.environ), None
    journal.write("session", pid=os.getpid(), began=time.monotonic(), obstacle=reason, is_program=_is_the_program())
    if not reason:
        try:
            keeper = Keeper(journal, settings.guard)
            config.add_cleanup(keeper.close)
            keeper.fork()
        except Exception as error:
            journal.write("session", obstacle=f"its process could not be forked ({type(error).__name__})")
            keeper = None
    journal.write("session", tester=os.getpid())
    recorder = Recorder(config, journal)
    plugins = [recorder, Tester(config, journal, settings, keeper), Controller(config, journal, settings, ours)]
    if journal.session.losses:
        plugins.append(Replay(config, journal, recorder))
    for plugin in plugins:
        config.pluginmanager.register(plugin)


def _is_the_program() -> bool:
    """Says whether pytest was run as a command, so that the process should end with the session."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name not in ("console_main", "_console_main"):
        frame = frame.f_back
    return frame is not None
