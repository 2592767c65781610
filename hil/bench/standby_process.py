"""Start a daemon's service process and camera process by `fork`, which saves a second of imports for each daemon.

A fork is safe only before the daemon has threads or device locks, so the children are forked in advance, and wait for
their arguments. A restarted child, and the valve process, start normally.
"""

import json
import os
import runpy
import socket
import subprocess
import sys
import traceback

import sprayerd.service.event_loop  # noqa: F401
from sprayerd.cameras import csi_process

SERVICE_ARGUMENTS = ("-m", "sprayerd.service")
CAMERA_ARGUMENTS = (csi_process.__file__,)
MAX_DESCRIPTOR_COUNT = 2
_standby_by_arguments = {}  # (pid, socket)


def _run_standby(arguments, connection):
    """Exit at the end of file if the daemon never starts this child."""
    os.closerange(3, connection.fileno())
    os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    message, descriptors, *_ = socket.recv_fds(connection, 4096, MAX_DESCRIPTOR_COUNT)
    if not message:
        return
    os.chdir(json.loads(message) or ".")
    os.setpgid(0, 0)
    sys.argv = [arguments[-1], *map(str, descriptors)]
    (runpy.run_module if arguments[0] == "-m" else runpy.run_path)(arguments[-1], run_name="__main__")


class _StandbyPopen(subprocess.Popen):
    def _execute_child(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, *other_arguments):
        standby = pass_fds and _standby_by_arguments.pop(tuple(args[1 : -len(pass_fds)]), None)
        if not standby:
            return super()._execute_child(args, executable, preexec_fn, close_fds, pass_fds, cwd, *other_arguments)
        self.pid, connection = standby
        with connection:
            socket.send_fds(connection, [json.dumps(cwd and str(cwd)).encode()], pass_fds)
        self._child_created = True
        return self._close_pipe_fds(*other_arguments[4:10])


def fork_standby_processes():
    """Call in the daemon's process, before its `main`."""
    for arguments in (SERVICE_ARGUMENTS, CAMERA_ARGUMENTS):
        local_socket, remote_socket = socket.socketpair()
        if not (pid := os.fork()):
            try:
                _run_standby(arguments, remote_socket)
            except Exception:
                traceback.print_exc()
                os._exit(1)
            finally:
                os._exit(0)
        remote_socket.close()
        _standby_by_arguments[arguments] = pid, local_socket
    subprocess.Popen = _StandbyPopen
