"""Fakes of each live source's device, on ptys, loopback sockets and a virtual CAN bus."""

import os
import socket
import threading
import time
import tty
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import can
from gpiod.edge_event import EdgeEvent
from gpiod.line import Value

from benchmarks.speed_scenes import format_gga, format_position, format_rmc
from sprayerd.config.speed import SPEED_SOURCES
from sprayerd.core.events import SpeedSample
from sprayerd.daemon.speed_thread import run_speed_reader
from sprayerd.speed import wheel_gpio
from sprayerd.speed.factory import open_speed_source

HOST = "127.0.0.1"
TIMEOUT_S = 20
MALFORMED_BYTES = b"\xff\x00$GNRMC,,\x80\x81\x7f" + b"9" * 900 + b"\r\n"


def open_source(table, priority=0):
    return open_speed_source(SPEED_SOURCES.parse_table(table), priority)


def read_samples(table):
    return [reading for reading in open_source(table).generate_readings(0.0) if isinstance(reading, SpeedSample)]


def find_free_port(socket_type=socket.SOCK_STREAM):
    with socket.socket(type=socket_type) as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline_s = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition was not met within {TIMEOUT_S} s"
        time.sleep(0.01)
    return result


class SourceReader:
    def __init__(self, table, priority=0):
        self.source, self.events, self._stop = open_source(table, priority), [], threading.Event()
        arguments = priority, self.source, time.monotonic(), self.events.append, self._stop
        self._thread = threading.Thread(target=run_speed_reader, args=arguments)
        self._thread.start()

    def get_events(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    def close(self):
        self._stop.set()
        self._thread.join(TIMEOUT_S)
        assert not self._thread.is_alive()


class Sender:
    """Sends `speed_mps` every 50 ms, or nothing while that is None."""

    table: dict

    def __init__(self):
        self.speed_mps, self.sends_malformed_data, self.travel_m = None, False, 0.0
        self._stop, self._start_s = threading.Event(), time.monotonic()
        self._thread = threading.Thread(target=self._run_loop)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self.close()

    def _run_loop(self):
        last_s = 0.0
        while not self._stop.wait(0.05):
            at_s, speed_mps = round(time.monotonic() - self._start_s, 2), self.speed_mps
            if speed_mps is not None:
                self.travel_m += speed_mps * (at_s - last_s)
                if self.sends_malformed_data:
                    self.write(MALFORMED_BYTES)
                self.send_speed(at_s, speed_mps)
            last_s = at_s

    def send_speed(self, at_s, speed_mps):
        self.write(format_rmc(at_s, speed_mps, position=format_position(self.travel_m)).encode())

    def attach_source(self, source):
        pass

    def close(self):
        pass


class SerialSender(Sender):
    def __init__(self):
        super().__init__()
        self._master_fd, self._slave_fd = os.openpty()
        tty.setraw(self._slave_fd)
        os.set_blocking(self._master_fd, False)
        self.table = {"source": "nmea", "port": os.ttyname(self._slave_fd), "baud": 460800}

    def write(self, data):
        with suppress(BlockingIOError):
            os.write(self._master_fd, data)

    def close(self):
        os.close(self._master_fd)
        os.close(self._slave_fd)


class PositionOnlySender(SerialSender):
    def send_speed(self, at_s, speed_mps):
        self.write(format_gga(at_s, format_position(self.travel_m))[1:].encode())


class TcpSender(Sender):
    def __init__(self):
        super().__init__()
        self._server, self.client = socket.create_server((HOST, 0)), None
        self._server.setblocking(False)
        self.port = self._server.getsockname()[1]
        self.table = {"source": "nmea", "tcp": f"{HOST}:{self.port}"}

    def write(self, data):
        with suppress(BlockingIOError):
            client, _ = self._server.accept()
            self.close_client()
            self.client = client
        with suppress(OSError, AttributeError):
            self.client.sendall(data[:20])  # a sentence may span TCP segments
            self.client.sendall(data[20:])

    def close_client(self):
        if self.client:
            self.client.close()

    def close(self):
        self.close_client()
        self._server.close()


class UdpSender(Sender):
    def __init__(self):
        super().__init__()
        self.port = find_free_port(socket.SOCK_DGRAM)
        self.table = {"source": "nmea", "udp": self.port}

    def write(self, data):
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(data, (HOST, self.port))


def encode_datagram(pgn, data):
    body = bytes([0x7F, pgn, len(data), *data])
    return b"\x80\x81" + body + bytes([sum(body) & 0xFF])


def encode_steer_message(kmh, sections=0xFFFF):
    return encode_datagram(254, round(10 * kmh).to_bytes(2, "little") + bytes(4) + sections.to_bytes(2, "little"))


class FakeAgOpenGps(UdpSender):
    def __init__(self):
        super().__init__()
        self.sections = 0b111
        self.table = {"source": "agopengps", "udp": self.port, "sections": [4, 4, 4]}

    def send_speed(self, at_s, speed_mps):
        self.write(encode_steer_message(3.6 * speed_mps, self.sections))


def encode_isobus(speed_mps, direction=1):
    return round(1000 * speed_mps).to_bytes(2, "little") + bytes(5) + bytes([0xFC | direction])


def encode_j1939(speed_mps):
    return b"\xff" + round(256 * 3.6 * speed_mps).to_bytes(2, "little") + b"\xff" * 5


class IsobusSender(Sender):
    source, identifier, encode_speed = "isobus", 0x0CFE49F0, staticmethod(encode_isobus)

    def __init__(self):
        super().__init__()
        self._bus = can.Bus(f"bus{id(self)}", "virtual")
        self.table = {"source": self.source, "interface": "virtual", "channel": f"bus{id(self)}"}

    def write(self, data):
        self._bus.send(can.Message(arbitration_id=self.identifier, data=data[:3] if data is MALFORMED_BYTES else data))

    def send_speed(self, at_s, speed_mps):
        self.write(self.encode_speed(speed_mps))

    def close(self):
        self._bus.shutdown()


class J1939Sender(IsobusSender):
    source, identifier, encode_speed = "j1939", 0x18FEF100, staticmethod(encode_j1939)


class FakeBoardWheel(Sender):
    """Emits the wheel counts that the valve process forwards from the board."""

    def __init__(self):
        super().__init__()
        self.table, self._count, self._pulse_s = {"source": "wheel", "pulses_per_m": 50}, 0, time.monotonic()

    def attach_source(self, source):
        self._source = source

    def write(self, data):
        pass

    def generate_pulse_times_s(self, speed_mps):
        now_s = time.monotonic()
        if not speed_mps or now_s - self._pulse_s > 1:
            self._pulse_s = now_s
        while speed_mps and self._pulse_s + 0.02 / speed_mps <= now_s:
            self._pulse_s += 0.02 / speed_mps
            self._count += 1
            yield self._pulse_s

    def send_speed(self, at_s, speed_mps):
        self._source.receive_count((max(self.generate_pulse_times_s(speed_mps), default=time.monotonic()), self._count))


class FakeGpioWheel(FakeBoardWheel):
    """Fakes a gpiod line request, using gpiod's event type."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.table |= {"pin": 17}
        self.grounded_pins, self.requests, self.edges = set(), [], deque()
        monkeypatch.setattr(wheel_gpio, "find_chip", lambda label, table: f"chip {label}")
        monkeypatch.setattr(wheel_gpio.gpiod, "request_lines", self._request_lines)

    def _request_lines(self, path, **options):
        self.requests.append(SimpleNamespace(path=path, **options))
        return _FakeLineRequest(self)

    def add_edge(self, pin, is_rising, at_s, sequence_number=0):
        edge_type = EdgeEvent.Type.RISING_EDGE if is_rising else EdgeEvent.Type.FALLING_EDGE
        self.edges.append(EdgeEvent(edge_type.value, round(at_s * 1e9), pin, 0, sequence_number))

    def send_speed(self, at_s, speed_mps):
        pass

    def enqueue_due_edges(self):
        for pulse_s in self.generate_pulse_times_s(self.speed_mps):
            self.add_edge(17, True, pulse_s, self._count)


class _FakeLineRequest:
    def __init__(self, wheel):
        self._wheel = wheel

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def get_value(self, pin):
        return Value(pin not in self._wheel.grounded_pins)

    def wait_edge_events(self, timeout):
        self._wheel.enqueue_due_edges()
        return bool(self._wheel.edges)

    def read_edge_events(self, max_count):
        return [self._wheel.edges.popleft() for _ in range(min(max_count, len(self._wheel.edges)))]
