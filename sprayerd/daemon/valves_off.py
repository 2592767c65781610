"""`valves off`: disarms or kills the daemon, then closes the valves of the stored and the configured wiring."""

import os
import pwd
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from sprayerd.config.file import load_wiring
from sprayerd.config.root import get_path_lock_names
from sprayerd.config.valves import ValvesConfig
from sprayerd.core.faults import Fault
from sprayerd.core.status import DaemonStatus
from sprayerd.daemon.emergency_shutoff import close_valves, has_opposite_polarity, kill_process
from sprayerd.daemon.wiring_store import StoredWiring, load_wirings
from sprayerd.errors import SprayerError
from sprayerd.ipc import device_locks
from sprayerd.ipc.control_client import parse_status, send_request
from sprayerd.plugins import is_builtin
from sprayerd.valves.factory import load_driver

REPLY_TIMEOUT_S = 0.3  # a daemon that takes longer to confirm the disarm is killed
CLOSED_TIMEOUT_S = 1.0
POLL_INTERVAL_S = 0.01


class _ShutoffTarget(NamedTuple):
    driver: ValvesConfig
    owner_uid: int  # the stored record's owner, or the effective UID for a configured driver


def shut_off_valves(config_path: Path) -> str:
    """Return a summary. Raises SprayerError, after closing every reachable valve, if a valve may still be open."""
    shutoff, path_lock_names = _Shutoff(), get_path_lock_names(config_path.absolute())
    stored_wirings, config_error = load_wirings(path_lock_names), f"{config_path} has no [valves] table"
    try:
        configured_drivers = load_wiring(config_path).drivers
    except Exception as error:  # an invalid configuration must not prevent closing the valves
        configured_drivers, config_error = [], str(error)
    targets = shutoff.select_targets(stored_wirings, configured_drivers)
    lock_names = [*path_lock_names, *(name for target in targets for name in target.driver.get_lock_names())]
    lock_names += [name for wiring in stored_wirings for name in wiring.record.claims]
    live_lock_names = shutoff.stop_daemons(list(dict.fromkeys(lock_names)))
    unclosed_wirings = [wiring for wiring in stored_wirings if live_lock_names.isdisjoint(wiring.record.claims)]
    shutoff.errors += [
        error for record, _, load_errors in unclosed_wirings if not record.valves_closed for error in load_errors
    ]
    if not (targets or live_lock_names or stored_wirings):
        shutoff.errors.append(f"no wiring is stored, and {config_error}")
    elif not (targets or live_lock_names):
        shutoff.errors.append(config_error)
    elif not configured_drivers:
        shutoff.notes.append(f"used the wiring of the last run, as {config_error}")
    shutoff.close_targets(
        [target for target in targets if live_lock_names.isdisjoint(target.driver.get_lock_names() or path_lock_names)]
    )
    if shutoff.errors:
        raise SprayerError("; ".join(dict.fromkeys(shutoff.errors)) + ": cut the valves' power")
    return "\n".join([f"{shutoff.action}valves closed", *(f"note: {note}" for note in shutoff.notes)])


class _Shutoff:
    def __init__(self) -> None:
        self.action = ""
        self.errors: list[str] = []
        self.notes: list[str] = []

    def select_targets(
        self, stored_wirings: list[StoredWiring], configured_drivers: list[ValvesConfig]
    ) -> list[_ShutoffTarget]:
        """Merge the wirings. The priority order is an unfinished run, the configuration, then a finished run."""
        current_uid = os.geteuid()
        prioritized_targets = [(1, _ShutoffTarget(driver, current_uid)) for driver in configured_drivers]
        prioritized_targets += [
            (
                2 if record.valves_closed else 0,
                _ShutoffTarget(driver, current_uid if driver in configured_drivers else owner_uid),
            )
            for record, owner_uid, _ in stored_wirings
            for driver in record.drivers
        ]
        targets: list[_ShutoffTarget] = []
        for _, target in sorted(prioritized_targets, key=lambda pair: pair[0]):
            if conflicting_drivers := [
                other.driver for other in targets if has_opposite_polarity(target.driver, other.driver)
            ]:
                device, active_low = (
                    conflicting_drivers[0].get_lock_names()[0],
                    getattr(conflicting_drivers[0], "active_low", None),
                )
                self.notes.append(f"active_low has changed since the last run; used {active_low} for {device}")
            elif target not in targets:
                targets.append(target)
        return targets

    def stop_daemons(self, lock_names: list[str]) -> set[str]:
        """Disarm or kill every holder of `lock_names`. Return those held by daemons that closed their own valves."""
        is_disarmed: dict[int, bool] = {}
        live_lock_names = set()
        for name in lock_names:
            if (pid := _find_holder(name)) is not None:
                if pid not in is_disarmed:
                    is_disarmed[pid] = self._disarm_daemon(name)
                    if not is_disarmed[pid]:
                        self.action = "the daemon did not respond and was killed; "
                        self._kill_process(pid)
                if is_disarmed[pid]:
                    live_lock_names.add(name)
        for name in lock_names:
            if (
                name not in live_lock_names
                and (pid := _find_holder(device_locks.VALVE_PROCESS_PREFIX + name)) is not None
            ):
                self._kill_process(pid)
        return live_lock_names

    def close_targets(self, targets: list[_ShutoffTarget]) -> None:
        while targets:
            # One batch has one owner, and opens no device twice.
            owner_uid, batch, deferred_targets, used_lock_names = targets[0].owner_uid, [], [], set[str]()
            for target in targets:
                if target.owner_uid != owner_uid or not used_lock_names.isdisjoint(target.driver.get_lock_names()):
                    deferred_targets.append(target)
                elif owner_uid == os.geteuid() or target.driver.driver != "virtual":  # its trace can be any file
                    batch.append(target.driver)
                    used_lock_names.update(target.driver.get_lock_names())
            for driver in filter(is_builtin, batch):
                with suppress(SprayerError):  # close_valves reports the error
                    load_driver(driver)
            try:
                with _drop_privileges(owner_uid):
                    self.errors += close_valves(batch).values()
            except (KeyError, OSError) as error:
                self.errors.append(f"cannot act as user {owner_uid}, who stored the wiring ({error})")
            targets = deferred_targets

    def _disarm_daemon(self, lock_name: str) -> bool:
        """Return True once the holder of `lock_name` confirms that its valves are closed."""
        deadline_s = time.monotonic() + REPLY_TIMEOUT_S + CLOSED_TIMEOUT_S
        try:
            status = _send_command(lock_name, "disarm", REPLY_TIMEOUT_S)
            while status.open_nozzles or status.valve_pid is None:
                if time.monotonic() > deadline_s:
                    return False
                time.sleep(POLL_INTERVAL_S)
                status = _send_command(lock_name, "status", CLOSED_TIMEOUT_S)
        except SprayerError, OSError, ValueError:
            return False
        self.action = self.action or "daemon disarmed; "
        self.errors += [
            f"disarmed, but a driver cannot be reached ({fault.detail})"
            for fault in status.faults
            if fault.code is Fault.VALVE_LINK_LOST
        ]
        return True

    def _kill_process(self, pid: int) -> None:
        try:
            kill_process(pid)
        except psutil.AccessDenied:
            self.errors.append(f"process {pid} may open the valves again, and only sudo can kill it")


def _find_holder(lock_name: str) -> int | None:
    with suppress(
        device_locks.DaemonUnresponsiveError
    ):  # a daemon that accepts no connections cannot renew the valve lease
        if connection := device_locks.connect_to_holder(
            [device_locks.DISARM_SOCKET_PREFIX + lock_name, lock_name], REPLY_TIMEOUT_S
        ):
            with connection:
                return device_locks.get_peer_credentials(connection).pid
    return None


def _send_command(lock_name: str, action: str, timeout_s: float) -> DaemonStatus:
    lock_names = [device_locks.DISARM_SOCKET_PREFIX + lock_name, lock_name] if action == "disarm" else [lock_name]
    if (connection := device_locks.connect_to_holder(lock_names, timeout_s)) is None:
        raise ConnectionRefusedError
    with connection:
        return parse_status(send_request(connection, {"action": action}))


@contextmanager
def _drop_privileges(uid: int) -> Iterator[None]:
    """As root, switch to `uid`, so that its record can open only the devices that `uid` has permission for."""
    if uid == 0 or os.geteuid() != 0:
        yield
        return
    user, original_gid, original_groups = pwd.getpwuid(uid), os.getegid(), os.getgroups()
    try:
        os.initgroups(user.pw_name, user.pw_gid)
        os.setegid(user.pw_gid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(original_gid)
        os.setgroups(original_groups)
