"""Each position includes the receiver's accuracy and the Unix time."""

from datetime import datetime

import pytest

from benchmarks.speed_scenes import format_position, format_sentence, format_utc
from sprayerd.config.speed import NmeaConfig
from sprayerd.core.events import Position
from sprayerd.speed.nmea.fixes import FixAssembler
from sprayerd.speed.nmea.sentences import parse_sentence
from tests.speed.senders import open_source


def build_rmc(time_s, date="010625", mode="A", status="A"):
    return format_sentence(f"GNRMC,{format_utc(time_s)},{status},{format_position()},0.0,,{date},,,{mode}")


def build_gga(time_s, quality=4, hdop=0.6):
    return format_sentence(f"GNGGA,{format_utc(time_s)},{format_position()},{quality},12,{hdop},114.6,M,46.4,M,,")


def build_gst(time_s, north_m, east_m):
    return format_sentence(f"GNGST,{format_utc(time_s)},12,,,,{north_m},{east_m},9.0")


def read_live_positions(lines):
    assembler = FixAssembler(NmeaConfig(source="nmea", udp=1), 0)
    readings = [
        assembler.add_sentence(parse_sentence(line.encode()), index / 50, index / 50)
        for index, line in enumerate(lines)
    ]
    return [reading for batch in readings for reading in batch if isinstance(reading, Position)]


def parse_unix_s(text):
    return datetime.fromisoformat(text + "Z").timestamp()


@pytest.mark.parametrize(
    ("lines", "expected_m"),
    [
        ([build_gga(0, 4, 0.5)], 0.01),
        ([build_gga(0, 5, 1.0)], 0.3),
        ([build_gga(0, 2, 2.0)], 1.0),
        ([build_gga(0, 1, 8.0)], 12.0),
        ([build_gga(0, 1, "")], 1.5),
        ([build_gga(0, 6, 0.0)], 10.0),
        ([build_rmc(0, mode="R")], 0.02),
        ([build_rmc(0, mode="")], 1.5),
        ([format_sentence(f"GNGNS,{format_utc(0)},{format_position()},ANF,12,2.0,114.6,46.4,,")], 0.6),
        ([format_sentence("GNGSA,A,3,01,02,03,04,,,,,,,,,5.0,4.0,3.0"), build_rmc(0)], 6.0),
        ([build_gst(0, 3, 4), build_gga(0)], 5.0),
        ([build_gst(0, 0, 0), build_gga(0, 5, 1.0)], 0.3),
    ],
)
def test_accuracy_comes_from_gst_or_else_from_quality_and_hdop(lines, expected_m):
    assert [position.accuracy_m for position in read_live_positions(lines)] == [pytest.approx(expected_m)]


def test_position_accuracy_matches_its_own_fix():
    sigmas_m = [0.01, 0.01, 0.01, 4.0, 0.5]
    lines = [
        line
        for time_s, sigma_m in enumerate(sigmas_m)
        for line in (build_rmc(time_s), build_gga(time_s), build_gst(time_s, sigma_m, 0))
    ]
    assert [position.accuracy_m for position in read_live_positions(lines)][2:] == sigmas_m[2:]


def test_a_lost_gst_loses_no_position_and_expires_with_the_fix_quality():
    lines = [line for time_s in range(3) for line in (build_gga(time_s), build_gst(time_s, 0.01, 0))]
    positions = read_live_positions([*lines, build_gga(3, 1, 2.0), build_gga(4, 1, 2.0)])
    assert [position.accuracy_m for position in positions][2:] == [0.01, 3.0, 3.0]


@pytest.mark.parametrize(
    "lines",
    [
        [build_rmc(86399, "311225"), build_rmc(0, "010126"), build_rmc(1, "010126")],
        [build_rmc(86399, "311225"), build_rmc(0, "311225"), build_rmc(1, "010126")],
        [build_rmc(86399, "311225"), build_gga(0), build_gga(1)],
        [build_gga(86399), format_sentence("GNZDA,235959.40,31,12,2025,00,00"), build_gga(0), build_gga(1)],
        [build_rmc(86399, "170506"), build_rmc(0, "180506"), build_rmc(1, "180506")],
    ],
    ids=["rmc", "late date", "gga after rmc", "zda", "week rollover"],
)
def test_unix_time_is_continuous_across_midnight(lines):
    midnight_s = parse_unix_s("2026-01-01T00:00:00")
    assert [position.unix_s for position in read_live_positions(lines)][-2:] == [midnight_s, midnight_s + 1]


def test_a_date_sent_without_a_fix_is_ignored():
    lines = [build_rmc(5, "060180", "N", "V"), format_sentence("GNZDA,000005.00,06,01,1980,00,00"), build_gga(6)]
    assert [position.unix_s for position in read_live_positions(lines)] == [None]


def test_an_old_recording_is_not_dated_in_the_future(tmp_path):
    (tmp_path / "a.nmea").write_text(build_rmc(3600, "150618"))
    *_, position = open_source({"source": "nmea", "path": tmp_path / "a.nmea"}).generate_readings(0.0)
    assert position.unix_s == parse_unix_s("2018-06-15T01:00:00")
