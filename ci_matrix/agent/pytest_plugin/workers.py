"""Resumes a session under pytest-xdist, which replaces a dead worker itself.

A `Worker` records its tests. The `Controller` holds the replacement back until the guard has answered, and turns
xdist's report of a crash into the lost test's.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Generator, Mapping

import pytest

from .journal import CRASH, GIVEN_UP, JOURNAL_VARIABLE, POISON, Journal, PluginSettings, TestLoss
from .recorder import Tester
from .replay import closing_reports, report_from, report_not_run


class Worker(Tester):
    """Records the tests of one worker, whose reports the controller records."""

    def __init__(self, config: pytest.Config, journal: Journal, settings: PluginSettings) -> None:
        super().__init__(config, journal, settings, keeper=None)
        self._name, self._given_up = os.environ["PYTEST_XDIST_WORKER"], journal.path + GIVEN_UP
        self._access = os.access  # a test may replace it
        self._session: pytest.Session

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        self.can_be_replaced = getattr(self.config, "workerinput", {}).get("ci_matrix_resumes", False)
        self.config.pluginmanager.register(_Skipper(self))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._name == "gw0":  # all collect the same, and the controller's ids may have a group's name added
            self.write("collected", tests=[item.nodeid for item in session.items])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, Any, None]:
        self.poison = None
        self.write("start", id=item.nodeid, worker=self._name)
        yield
        self.write("idle")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Leaves before a poisoned test's last report is sent, since xdist's report of the death takes its place."""
        if self.poison and report.when == "teardown":
            self.leave(self._session, self.as_data(report))

    def why_given_up(self) -> str | None:
        return Path(self._given_up).read_text(encoding="utf-8") if self._access(self._given_up, os.F_OK) else None


class _Skipper:
    """Reports a worker's tests as not run, once the guard has given up."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        why = self._worker.why_given_up()
        if why:
            report_not_run(item.config, item.nodeid, why)
        return True if why else None


class Controller:
    """Brings the plug-in to the workers, and reports the test in which one has died. It acts only under xdist."""

    def __init__(
        self, config: pytest.Config, journal: Journal, settings: PluginSettings, ours: Mapping[str, str]
    ) -> None:
        """Takes in `ours` the variables by which the plug-in got into this process."""
        self._config, self._journal, self._settings, self._ours = config, journal, settings, ours
        self._logged: dict[object, list[pytest.TestReport]] = {}  # by worker, of the test that it runs
        self._loss: TestLoss | None = None  # of the worker that has just gone

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        # A conftest.py may have changed PYTHONPATH since, which the workers must inherit.
        entries = filter(None, [self._settings.site_folder, os.environ.get("PYTHONPATH")])
        os.environ.update(self._ours, PYTHONPATH=os.pathsep.join(entries))
        os.environ[JOURNAL_VARIABLE] = self._journal.path
        self._config.add_cleanup(self._forget_journal)
        self._config.pluginmanager.register(_AfterReruns(self))
        if self._config.option.dist == "each":
            self._journal.write("session", obstacle="under `--dist each`, xdist drops tests when it replaces workers")

    def _forget_journal(self) -> None:
        os.environ.pop(JOURNAL_VARIABLE, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["ci_matrix_resumes"] = not self._journal.update().obstacle

    @pytest.hookimpl(optionalhook=True, hookwrapper=True)
    def pytest_xdist_make_scheduler(self) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.excinfo and hasattr(outcome.get_result(), "workqueue"):
            _mend_scheduler_of_scopes(outcome.get_result())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        node = getattr(report, "node", None)
        if node:
            if report.when == "setup":
                self._logged[node] = []
            self._logged.setdefault(node, []).append(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """Waits for the guard, if the worker has died in a test."""
        self._loss = None
        session = self._journal.update() if error else None
        test = session and not session.obstacle and session.test_of(session.workers.get(node.gateway.id, 0))
        if not test:
            return
        self._loss = self._journal.await_loss(test, self._settings.guard)
        if self._config.option.maxworkerrestart is None:
            self._dsession._failed_nodes_count -= 1  # its default limit is for workers that cannot start

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, report: Any) -> bool | None:
        """Reports a lost test, unless it has crashed: other plug-ins may run that again, as they would without this."""
        return None if self._loss and self._loss.cause == CRASH else self.report_loss(report)

    def report_loss(self, report: Any) -> bool | None:
        """Makes xdist's report of a crash the lost test's last, and logs those that come before it."""
        loss, node = self._loss, report.node
        if not loss or not report.failed:
            return None
        if loss.cause == POISON:
            withheld = (e.attached for e in self._journal.entries() if (e.kind, e.pid) == ("poisoned", loss.pid))
            missing = [report_from(self._config, next(withheld))]
        else:
            logged = [each for each in self._logged.get(node, ()) if each.nodeid == loss.test]
            missing = closing_reports(loss, logged, (), None)
        for each in missing:
            each.node = node  # type: ignore[attr-defined]
            self._dsession._handlefailures(each)  # xdist does not count a crash toward --maxfail
        for each in missing[:-1]:
            self._config.hook.pytest_runtest_logreport(report=each)
        vars(report).update(vars(missing[-1]))
        return True

    @property
    def _dsession(self) -> Any:
        return self._config.pluginmanager.get_plugin("dsession")


class _AfterReruns:
    """Reports a crash that no other plug-in has chosen to run again."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    @pytest.hookimpl(trylast=True)
    def pytest_handlecrashitem(self, report: Any) -> bool | None:
        return self._controller.report_loss(report)


def _mend_scheduler_of_scopes(scheduler: Any) -> None:
    """Makes `--dist loadfile`, `loadscope` and `loadgroup` go on after a worker's death.

    As they are, they run its test again, and can give its replacement too little work for it to start.
    """
    remove_node, reschedule = scheduler.remove_node, scheduler._reschedule

    def remove_node_and_its_test(node: Any) -> str | None:
        units = scheduler.assigned_work[node]
        pending = [(unit, test) for unit in units.values() for test, is_done in unit.items() if not is_done]
        test = None
        if pending:
            unit, test = pending[0]
            unit[test] = True
            scheduler.assigned_work[node] = {scope: unit for scope, unit in units.items() if not all(unit.values())}
            scheduler._reschedule = give_enough_work
        remove_node(node)
        return test

    def give_enough_work(node: Any) -> None:
        if node in scheduler.registered_collections:
            reschedule(node)
            if scheduler._pending_of(scheduler.assigned_work[node]) == 1:  # a worker starts a test once it has the next
                reschedule(node)

    scheduler.remove_node = remove_node_and_its_test
