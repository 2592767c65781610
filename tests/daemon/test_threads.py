"""An unexpected exception in a thread is reported, and leaves no valve open."""

import select
import subprocess
import sys
import threading
import time

import pytest
import structlog
from pymodbus.client import ModbusSerialClient

from hil.bench.device import wait_until
from hil.bench.relays import LcusBoard, ModbusBoard
from sprayerd.config.rig import build_rig
from sprayerd.config.valves import ModbusConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.daemon import valve_link
from sprayerd.errors import SprayerError
from sprayerd.ipc.valve_messages import ValveProcessInit
from sprayerd.pipeline.log_writer import LogWriter
from sprayerd.pipeline.pulses import Pulse, PulseCsvWriter
from sprayerd.valves.modbus import ModbusDriver
from sprayerd.valves.serial_link import SerialLink
from tests.rigs import build_config


def raise_error(*arguments, **keywords):
    raise RuntimeError("injected")


def test_the_modbus_driver_reports_an_exception_then_closes_and_resumes(tmp_path, monkeypatch):
    with ModbusBoard(tmp_path, 2) as relays:
        driver = ModbusDriver(ModbusConfig(port=relays.table["port"]), 2)
        driver.send([Edge(time.monotonic(), 0, True)])
        relays.wait_open([0])
        with monkeypatch.context() as patch:
            patch.setattr(ModbusSerialClient, "write_coils", raise_error)
            wait_until(
                lambda: "injected" in (driver.poll(time.monotonic()).error_message or ""), "the error message", 5
            )
        relays.wait_closed()
        wait_until(lambda: driver.poll(time.monotonic()).error_message is None, "the recovery")
        driver.send([Edge(time.monotonic(), 1, True)])
        relays.wait_open([1])
        driver.close()
        relays.wait_closed()


def test_a_lost_port_is_reopened_after_an_exception(tmp_path, monkeypatch):
    with LcusBoard(tmp_path, 2) as relays:
        link, attempted = SerialLink(relays.table["port"], 9600), threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(link, "_open_port", lambda: raise_error(attempted.set()))
            relays.unplug()
            wait_until(lambda: link.read() or attempted.is_set(), "an attempt to reopen")
        relays.plug()
        wait_until(link.poll_reconnection, "the port", 5)
        assert link.error_message is None
        link.close()


def test_an_exception_in_the_recovery_thread_stops_the_daemon(monkeypatch):
    config = build_config(valves={"driver": "virtual"})
    link = valve_link.ValveLink(ValveProcessInit(build_rig(config).nozzles, config.drivers, config.get_lock_names()))
    link.wait_until_ready()
    monkeypatch.setattr(valve_link, "_ValveProcess", raise_error)
    link._child.process.kill()
    with pytest.raises(RuntimeError, match="injected"):
        wait_until(lambda: link.poll(time.monotonic()) is None, "the exception", 5)
    link.close()


def test_the_log_continues_after_a_line_that_cannot_be_rendered(capfd):
    class Unprintable:
        __repr__ = raise_error

    writer = LogWriter()
    try:
        structlog.get_logger().info("first", value=Unprintable())
        wait_until(lambda: writer.is_dropping_lines, "the loss to be reported", 5)
        structlog.get_logger().info("second")
        wait_until(lambda: not writer.is_dropping_lines, "the next line", 5)
    finally:
        writer.close()
        structlog.reset_defaults()
    assert "second" in capfd.readouterr().err


@pytest.mark.parametrize("statement", ["warnings.warn('library text')", "logging.getLogger('x').error('library text')"])
def test_a_library_warning_does_not_block_its_thread_while_the_log_is_blocked(statement):
    program = f"""if True:
        import fcntl, logging, os, warnings
        from sprayerd.pipeline.log_writer import LogWriter
        os.write(2, b" " * fcntl.fcntl(2, fcntl.F_GETPIPE_SZ))
        writer = LogWriter()
        {statement}
        print("continued", flush=True)
        input()
    """
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], text=True, **streams) as process:
        try:
            assert select.select([process.stdout], [], [], 20)[0]
            assert process.stdout.readline() == "continued\n"
            assert "library text" in process.stderr.readline()
        finally:
            process.kill()


def test_pulse_csv_writer_reports_any_exception(tmp_path):
    writer = PulseCsvWriter(tmp_path / "pulses.csv")
    writer._queue.put(Pulse(1, "not a number", 0.0))
    with pytest.raises(SprayerError, match="incomplete"):
        writer.close()
