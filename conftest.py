"""Parallel scheduling for both hil/ and tests/.

Tests of live processes have deadlines, and the heaviest need most of a core, so they get one worker for each core.
Further workers run CPU-bound tests at a lower priority while the real-time tests sleep.
"""

import fcntl
import os
from fnmatch import fnmatch

import pytest
from xdist.scheduler import LoadScopeScheduling

# Otherwise each process that imports numpy starts a spinning thread for every core.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

MAX_CORE_COUNT = 8  # more workers would only wait for the longest file
CPU_BOUND_NICENESS = 10
REALTIME_NICENESS = -15  # as in hil.bench.cab, whose daemons would otherwise starve those of other workers


def pytest_addoption(parser):
    parser.addini("cpu_bound_tests", "patterns of test files that have no deadline, longest first", type="args")
    parser.addini("independent_tests", "patterns of test files whose tests may run on different workers", type="args")


def find_pattern_number(config, option_name, nodeid):
    """Return the number, from 1, of the option's first pattern that matches the test's file, or 0 if none does."""
    path, patterns = nodeid.partition("::")[0], config.getini(option_name)
    return next((number for number, pattern in enumerate(patterns, 1) if fnmatch(path, pattern)), 0)


class PriorityScheduling(LoadScopeScheduling):
    """Give one worker in three only CPU-bound files. The others take CPU-bound files when nothing else remains."""

    def _split_scope(self, nodeid):
        if not find_pattern_number(self.config, "independent_tests", nodeid):
            return nodeid.partition("::")[0]
        return "gpio" if "gpio" in nodeid else nodeid  # GPIO tests hold one lock, in hil.bench.header

    def _get_cpu_bound_rank(self, scope):
        return find_pattern_number(self.config, "cpu_bound_tests", scope)

    def _assign_work_unit(self, node):
        # Without privileges a worker cannot raise its priority again, so it gets no real-time test after a CPU-bound
        # one. Single tests go after whole files, so that the workers finish together.
        scopes = sorted(self.workqueue, key=lambda scope: (self._get_cpu_bound_rank(scope), "::" in scope))
        is_background_worker = self.nodes.index(node) % 3 == 2
        if is_background_worker or any(map(self._get_cpu_bound_rank, self.assigned_work[node])):
            scopes = list(filter(self._get_cpu_bound_rank, scopes))
        if scopes:
            self.workqueue.move_to_end(scopes[0], last=False)
            super()._assign_work_unit(node)
        else:
            node.shutdown()


def pytest_xdist_auto_num_workers():
    realtime_worker_count = min(os.process_cpu_count(), MAX_CORE_COUNT)
    return realtime_worker_count + realtime_worker_count // 2


def pytest_xdist_make_scheduler(config, log):
    return PriorityScheduling(config, log)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if not hasattr(item.config, "workerinput"):
        return
    if find_pattern_number(item.config, "cpu_bound_tests", item.nodeid):
        os.nice(max(0, CPU_BOUND_NICENESS - os.nice(0)))
    elif os.getuid() == 0:
        os.setpriority(os.PRIO_PROCESS, 0, REALTIME_NICENESS)


@pytest.fixture(scope="session")
def build_once(request, tmp_path_factory):
    """Return a function that calls `build(directory)` once for all workers, and returns that read-only directory."""
    base_directory = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        base_directory = base_directory.parent

    def build_directory(name, build):
        directory = base_directory / name
        with directory.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not directory.exists():
                staging_directory = tmp_path_factory.mktemp(name)
                build(staging_directory)
                staging_directory.rename(directory)
        return directory

    return build_directory


@pytest.fixture(scope="session", autouse=True)
def _use_fork_server():
    """The benchmarks share `SprayerHarness`, and measure a process that starts normally."""
    from hil.bench.fork_server import ForkedProcess
    from hil.bench.sprayer import SprayerHarness

    SprayerHarness.popen = ForkedProcess
