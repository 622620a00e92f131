"""A pytest plugin that keeps what each check finds, and saves it as it goes.

A check gives each statement about computed numbers to its `found` fixture, and fails at
its end if one was wrong. On the null GPU no number counts, so what must hold there too,
such as a reply's length, is asserted instead.
"""

import os
from statistics import median
from typing import Literal

import msgspec
import pytest

from tests.gpu.cases import CASES, Machine, Order


class Figure(msgspec.Struct):
    """A measurement over several rounds. Missing its target fails nothing."""

    title: str
    median: float
    low: float
    high: float
    unit: str
    target: str = ""


class Result(msgspec.Struct):
    name: str
    # Until the check ends, so that a crash or a hang leaves the truth behind.
    status: Literal["passed", "failed", "ran", "skipped"] = "failed"
    """On the null GPU, a check that reaches its end has only `ran`."""
    note: str = "it never ended"
    seconds: float = 0.0
    findings: list[tuple[str, bool]] = []
    figures: list[Figure] = []

    @property
    def wrong(self):
        return [text for text, is_right in self.findings if not is_right]


class Progress(msgspec.Struct):
    """The content of a case's file."""

    checks: list[Result] = []
    cpu_seconds: float = 0.0


class Found:
    def __init__(self, result, has_numbers=True, save=lambda: None):
        self._result, self._has_numbers, self._save = result, has_numbers, save

    def __call__(self, text, is_right=True):
        self._add(self._result.findings, (text, bool(is_right)))

    def at_most(self, title, values, limit):
        """A NaN among the values is beyond every limit."""
        worst = max(values, key=lambda value: (value != value, value))
        self(f"{title}: {worst:.2g}, limit {limit:.2g}", worst <= limit)

    def each(self, findings):
        for finding in findings:
            self(*finding)

    def figure(self, title, values, unit, target=""):
        figure = Figure(title, median(values), min(values), max(values), unit, target)
        self._add(self._result.figures, figure)

    def _add(self, entries, entry):
        print(f"    {entry}")
        if self._has_numbers:
            entries.append(entry)
            self._save()


class Recorder:
    """The hooks of a process that `make gpu-check` started."""

    def __init__(self, order):
        self._order, self._progress = order, Progress()
        self._has_numbers = not order.machine.is_null

    def _save(self):
        self._progress.cpu_seconds = sum(os.times()[:4])
        partial = self._order.results.with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(self._progress))
        partial.replace(self._order.results)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        words = item.originalname.partition("_")[2].replace("_", " ")
        title = item.get_closest_marker("title")
        result = item.stash[_RESULT] = Result(title.args[0] if title else words)
        item.stash[_FOUND] = Found(result, self._has_numbers, self._save)
        self._progress.checks.append(result)
        self._save()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report, result = (yield), item.stash[_RESULT]
        result.seconds += report.duration
        if report.skipped:
            result.status, result.note = "skipped", str(call.excinfo.value)
        elif report.failed:
            last = str(call.excinfo.value).strip().rpartition("\n")[2]
            note = f"{call.excinfo.typename}: {last:.300}"
            is_numbers = call.excinfo.errisinstance(WrongNumbers)
            result.status, result.note = "failed", "" if is_numbers else note
        elif call.when == "call":
            result.status, result.note = "passed" if self._has_numbers else "ran", ""
        if call.when == "setup" and not report.passed:
            item.session.shouldfail = "the other checks need the same fixtures"
        self._save()
        return report

    def pytest_sessionfinish(self, session):
        """The file tells of a failed check. Any other status now means a crash."""
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK


class WrongNumbers(AssertionError):
    pass


_RESULT, _FOUND = pytest.StashKey[Result](), pytest.StashKey[Found]()
_ORDER = pytest.StashKey[Order]()


def pytest_addoption(parser):
    parser.addoption("--gpu-order", help="how `make gpu-check` instructs a case")


def pytest_configure(config):
    for marker in (
        "title(text): a check's name in the report, if its function's will not do",
        "planted: the check meets a planted fault, and passes only if it finds that",
    ):
        config.addinivalue_line("markers", marker)
    if text := config.getoption("--gpu-order"):
        order = config.stash[_ORDER] = msgspec.json.decode(text, type=Order)
        config.pluginmanager.register(Recorder(order))


def _case_of(item):
    mark = item.get_closest_marker("gpu")
    return mark and mark.kwargs["case"]


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Keep each case's checks together and as written, which pytest would not."""
    places = {item: place for place, item in enumerate(items)}
    yield
    items.sort(key=lambda it: (_case_of(it), places[it]) if _case_of(it) else ("", 0))


def pytest_runtest_setup(item):
    """`make gpu-check` starts only the cases that can run, and plain pytest any."""
    case = _ORDER not in item.config.stash and _case_of(item)
    if case and CASES[case].needs_gpu and not Machine.find().has_gpu:
        pytest.skip("it needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    yield
    wrong = item.stash[_RESULT].wrong if _RESULT in item.stash else []
    if item.get_closest_marker("planted"):
        assert wrong, "the check missed the planted fault"
    elif wrong:
        raise WrongNumbers("; ".join(wrong))


@pytest.fixture
def found(request):
    stash = request.node.stash
    result = stash.setdefault(_RESULT, Result(request.node.name))
    return stash.setdefault(_FOUND, Found(result))


@pytest.fixture(scope="session")
def order(request, tmp_path_factory):
    logs = str(tmp_path_factory.mktemp("logs"))
    return request.config.stash.get(_ORDER, None) or Order("gpu", Machine.find(), logs)
