import pytest

from sprayerd.core.events import Sections, SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.speed import agopengps as backend_module
from tests.speed.senders import FakeAgOpenGps, encode_datagram, encode_steer_message, open_source, wait_until


@pytest.fixture
def parse_datagrams(monkeypatch):
    def parse_events(datagrams, event_type, sections=(2, 1, 2)):
        monkeypatch.setattr(backend_module, "read_udp", lambda address: iter(datagrams))
        monkeypatch.setattr(backend_module.time, "monotonic", lambda: 5.0)
        readings = [
            event
            for event in open_source({"source": "agopengps", "sections": sections}).generate_readings(0)
            if type(event) is event_type
        ]
        monkeypatch.undo()
        return [
            sorted(event.nozzles_off) if event_type is Sections else round(3.6 * event.speed_mps, 1)
            for event in readings
        ]

    return parse_events


def encode_sections_message(mask, tip_speed_mps=0.0):
    return encode_datagram(229, mask.to_bytes(8, "little") + bytes([round(10 * tip_speed_mps)] * 2))


def test_sections_start_off_and_follow_the_switches(parse_datagrams):
    assert parse_datagrams(
        [encode_steer_message(5, 0b111), encode_steer_message(5, 0b111), encode_steer_message(5, 0b010)], Sections
    ) == [
        [0, 1, 2, 3, 4],
        [],
        [0, 1, 3, 4],
    ]
    assert parse_datagrams([encode_steer_message(5, 0)], Sections, sections=[]) == []


def test_sections_above_16_come_from_the_64_section_message(parse_datagrams):
    assert parse_datagrams([encode_sections_message(0xBFFFF), encode_steer_message(5, 0)], Sections, [1] * 20)[1:] == [
        [18]
    ]


def test_malformed_and_unknown_datagrams_are_ignored(parse_datagrams):
    valid_datagram = encode_steer_message(12.3)
    assert parse_datagrams(
        [
            valid_datagram[:-1] + b"\0",
            valid_datagram[:9],
            b"",
            encode_datagram(254, b"\1"),
            encode_datagram(239, bytes(8)),
            valid_datagram,
        ],
        SpeedSample,
    ) == [12.3]


def test_free_drive_speed_requires_a_cross_check(parse_datagrams):
    assert parse_datagrams(
        [encode_steer_message(0), encode_steer_message(8), encode_steer_message(8)], SpeedSample
    ) == [0]
    assert parse_datagrams(
        [encode_steer_message(7.8), encode_sections_message(7, tip_speed_mps=0), encode_steer_message(8)], SpeedSample
    ) == [7.8]
    assert parse_datagrams(
        [encode_steer_message(7.8), encode_steer_message(8), encode_steer_message(8)], SpeedSample
    ) == [7.8, 8, 8]
    assert parse_datagrams([encode_sections_message(7, tip_speed_mps=2.2), encode_steer_message(8)], SpeedSample) == [8]


def test_timeout_switches_every_section_off(start_reader):
    with FakeAgOpenGps() as sender:
        sender.speed_mps, reader = 2.0, start_reader(sender.table | {"timeout_s": 0.2})
        wait_until(lambda: any(not event.nozzles_off for event in reader.get_events(Sections)))
        sender.speed_mps = None
        wait_until(lambda: reader.get_events(Sections)[-1].nozzles_off == set(range(12)))


def test_bind_error_names_the_address():
    table = FakeAgOpenGps().table | {"sections": []}
    first_reader = open_source(table).generate_readings(0)
    next(first_reader)
    with pytest.raises(SprayerError, match=r"cannot listen on 127\.0\.0\.1"):
        next(open_source(table).generate_readings(0))
    first_reader.close()
