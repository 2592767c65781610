"""Run `python -m sprayerd` in a child of a fork server that has already imported it, which saves a second of CPU time.

The child has its own pid, environment, standard streams and exit status. Use `subprocess` instead to test imports,
memory use or interpreter shutdown.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
from multiprocessing.connection import Connection

import sprayerd.config.file
import sprayerd.daemon.main_loop
import sprayerd.recording.factory  # noqa: F401
from hil.bench.standby_process import fork_standby_processes
from sprayerd.cli.main import main

COMMAND_PREFIX = [sys.executable, "-m", "sprayerd"]
_INITIAL_SYS_PATH = sys.path.copy()  # multiprocessing would pass on the entries that a test adds
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


def _run_main(arguments, environment, cwd, sys_path, streams, niceness, preexec_fn):
    gc.freeze()  # a collection would copy every page shared with the server
    for descriptor, stream in enumerate(streams):
        os.dup2(stream.fileno(), descriptor)
        stream.close()
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), *sys_path]
    sys.argv = ["sprayerd", *arguments]
    os.nice(max(0, niceness - os.nice(0)))
    if preexec_fn:
        preexec_fn()
    if arguments[:1] == ["run"]:
        fork_standby_processes()
    main()


class ForkedProcess(subprocess.Popen):
    """A `Popen` for a command that starts with `COMMAND_PREFIX`."""

    def _execute_child(self, args, _executable, preexec_fn, _close_fds, _pass_fds, cwd, env, *other_arguments):
        assert args[:3] == COMMAND_PREFIX
        pipe_descriptors = stdin, _, _, stdout, _, stderr = other_arguments[3:9]
        # A Connection carries its descriptor to the child. -1 means that the stream is inherited.
        streams = [
            Connection(os.dup(inherited if redirected == -1 else redirected))
            for inherited, redirected in enumerate((stdin, stdout, stderr))
        ]
        settings = dict(env or os.environ), cwd, _INITIAL_SYS_PATH, streams, os.nice(0), preexec_fn
        self._process = _CONTEXT.Process(target=_run_main, args=(list(map(str, args[3:])), *settings), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        for stream in streams:
            stream.close()
        self._close_pipe_fds(*pipe_descriptors)

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def run_sprayerd(*arguments, popen=ForkedProcess, timeout_s=120, **options):
    """Run a command to completion, and return a `CompletedProcess` with its output as text."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with popen([*COMMAND_PREFIX, *map(str, arguments)], text=True, **streams | options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout_s)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
