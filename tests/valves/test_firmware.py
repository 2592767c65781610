"""The compiled firmware, tested frame by frame."""

import random
import time

import pytest
import serial

from hil.bench.device import wait_until
from sprayerd.valves import board_protocol as protocol
from sprayerd.valves.board_protocol import BoardOpcode, encode_command

TICKS_PER_MS = protocol.TICKS_PER_S // 1000


class FakeHost:
    def __init__(self, device):
        self.port = serial.Serial(device.table["port"], protocol.BAUD, timeout=0.002)
        self._reader = protocol.BoardStatusReader()
        self.sequence = 0
        self.status = None
        self.send_command(BoardOpcode.STOP)

    def encode_frame(self, opcode, lease_ms=75, edges=(), **options):
        """Times are in milliseconds from the last status."""
        ticks = self.status.ticks if self.status else 0
        self.sequence = (self.sequence + 1) % 256
        edges = [(ticks + at_ms * TICKS_PER_MS, valve, on) for at_ms, valve, on in edges]
        return encode_command(
            opcode, self.sequence, deadline_ticks=ticks + lease_ms * TICKS_PER_MS, edges=edges, **options
        )

    def send_command(self, opcode, **options):
        self.port.write(self.encode_frame(opcode, **options))
        wait_until(self._poll_response, "a response")
        return self.status

    def _poll_response(self):
        for status in self._reader.feed(self.port.read(4096)):
            # The board skips a response while it is transmitting a status; the next status substitutes for it.
            if status.sequence == self.sequence:
                self.status = status
                return True
        return False

    def start_board(self):
        """Under CPU load, a START can arrive after its own deadline, and is then correctly ignored."""
        wait_until(
            lambda: self.send_command(BoardOpcode.STOP) and self.send_command(BoardOpcode.START).is_running,
            "the board to start",
        )

    def open_valve(self):
        self.start_board()
        assert self.send_command(BoardOpcode.EDGES, edges=[(0, 1, True)]).open_mask == 0b10


@pytest.fixture(params=["uno", "mega"])
def board(request, device_factory):
    return device_factory("board", 12, board=request.param)


@pytest.fixture
def host(board, realtime_priority):
    time.sleep(0.02)
    host = FakeHost(board)
    yield host
    host.port.close()


def test_pins_float_until_the_polarity_is_known(board, host):
    host.send_command(BoardOpcode.EDGES, edges=[(0, 0, True)])
    assert set(board.levels.values()) == {"z"}


def test_each_valve_has_its_documented_pin(board, host):
    host.start_board()
    valve_count = host.status.valve_count
    for valve in range(valve_count):
        assert host.send_command(BoardOpcode.EDGES, edges=[(0, valve, True)]).open_mask == (2 << valve) - 1
    wait_until(lambda: len(board.list_on_edges()) == valve_count, "the trace")
    assert [change.valve for change in board.list_on_edges()] == list(range(len(board.levels)))


def test_lease_expiry_closes_valves_and_sounds_alarm(board, host):
    host.open_valve()
    wait_until(lambda: board.alarm, "the alarm")
    on_edge, off_edge = board.changes
    assert off_edge.at_s - on_edge.at_s < 0.08
    host.send_command(BoardOpcode.STOP)
    assert not host.send_command(BoardOpcode.EDGES, edges=[(0, 1, True)]).open_mask


@pytest.mark.parametrize(
    "options",
    [{"lease_ms": -1}, {"lease_ms": 500}, {"edges": [(0, 32, True)]}],
    ids=["stale", "lease too long", "invalid valve index"],
)
def test_invalid_frame_closes_all_valves(host, options):
    host.open_valve()
    status = host.send_command(BoardOpcode.EDGES, **options)
    assert (status.is_running, status.open_mask) == (False, 0)


def test_lost_frame_closes_all_valves(host):
    host.open_valve()
    host.encode_frame(BoardOpcode.EDGES, edges=[(0, 1, False)])
    status = host.send_command(BoardOpcode.EDGES)
    assert (status.is_running, status.open_mask) == (False, 0)


def test_queue_overflow_closes_all_valves(host):
    host.open_valve()
    for _ in range(5):
        status = host.send_command(BoardOpcode.EDGES, edges=[(120, 2, False)] * 32)
    assert (status.is_running, status.open_mask) == (False, 0)


def test_edges_of_one_valve_keep_arrival_order(board, host):
    host.start_board()
    host.send_command(BoardOpcode.EDGES, edges=[(20, 1, True), (19, 1, False)])
    wait_until(lambda: len(board.changes) == 2, "a pulse")
    assert board.changes[1].at_s - board.changes[0].at_s < 0.001


def test_the_watchdog_restarts_hung_firmware(board, host):
    host.open_valve()
    board.hang()
    wait_until(lambda: set(board.levels.values()) == {"z"}, "a reset")
    assert board.changes[1].at_s - board.changes[0].at_s < 0.1
    time.sleep(0.02)
    host.open_valve()


def mutate_frame(frame, rng):
    """Change, drop, repeat or insert a few bytes between the frame's delimiters."""
    body = bytearray(frame[1:-1])
    for _ in range(rng.randint(1, 4)):
        index = rng.randrange(len(body))
        byte = body[index]
        edits = [[byte ^ 1 << rng.randrange(8)], [rng.randrange(256)], [], [byte, byte], [0xDB, byte], [0xC0]]
        body[index : index + 1] = rng.choice(edits)
    mutant = b"\xc0" + body + b"\xc0"
    return mutate_frame(frame, rng) if _get_payload(mutant) == _get_payload(frame) else mutant


def _get_payload(frame):
    return frame.strip(b"\xc0").replace(b"\xdb", b"")


def test_random_and_mutated_bytes_open_nothing_on_a_running_board(board, host):
    """Each mutated frame is derived from the frame that the board would execute next."""
    rng = random.Random(3)
    for _ in range(100):
        host.start_board()
        open_frame = host.encode_frame(
            BoardOpcode.EDGES, edges=[(0, valve, True) for valve in range(rng.randint(1, 4))]
        )
        invert_frame = host.encode_frame(BoardOpcode.START, active_low=True)
        garbage = [
            rng.randbytes(rng.randrange(200)),
            *(mutate_frame(frame, rng) for frame in [open_frame, invert_frame] * 4),
        ]
        rng.shuffle(garbage)
        host.port.write(b"".join(garbage))
    host.send_command(BoardOpcode.STOP)
    assert not board.list_on_edges()
    host.open_valve()
