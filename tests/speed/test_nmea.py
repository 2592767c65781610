import math
from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.speed_scenes import format_gga, format_position, format_rmc, format_sentence, format_utc, simulate_nmea
from sprayerd.config.speed import NmeaConfig
from sprayerd.core.events import Position, SpeedSample
from sprayerd.simulation.drive import Drive
from sprayerd.speed.nmea.fixes import FixAssembler
from sprayerd.speed.nmea.sentences import parse_sentence
from tests.speed.senders import open_source, read_samples

REVERSING_DRIVE = Drive([(0, 2), (4, 2), (6, -1.5), (9, -1.5), (11, 2)], 14)


@pytest.fixture
def parse_log(tmp_path):
    def parse_text(text, **overrides):
        (tmp_path / "a.nmea").write_bytes(text if isinstance(text, bytes) else "".join(text).encode())
        return read_samples({"source": "nmea", "path": tmp_path / "a.nmea"} | overrides)

    return parse_text


def parse_stream(arrivals):
    assembler = FixAssembler(NmeaConfig(source="nmea", udp=1), 0)
    readings = [
        reading
        for at_s, line in arrivals
        for reading in assembler.add_sentence(parse_sentence(line.encode()), at_s, at_s)
    ]
    return [reading for reading in readings if isinstance(reading, SpeedSample)]


def format_vtg(kmh, mode="A"):
    return format_sentence(f"GPVTG,10.0,T,,M,{kmh / 1.852:.3f},N,{kmh:.3f},K,{mode}")


def test_road_log_yields_every_speed_across_midnight(shared):
    path = shared / "data/logs/road.nmea"
    speeds_kn = [float(line.split(",")[7]) for line in path.read_text().splitlines() if line.startswith("$GPRMC")]
    samples = read_samples({"source": "nmea", "path": path})
    assert [sample.speed_mps for sample in samples] == pytest.approx(
        [speed_kn * 0.514444 for speed_kn in speeds_kn], abs=0.12
    )
    assert samples[0].speed_mps == pytest.approx(23.2014, abs=1e-4)
    assert [sample.at_s for sample in samples] == list(range(0, 462, 2))
    assert all(sample.timeout_s > 2 for sample in samples)


def test_farm_log_yields_speeds_from_positions_only(shared):
    samples = read_samples({"source": "nmea", "path": shared / "data/logs/farm-gga-only.nmea"})
    # The first two fixes are 0.00073' north and 0.00075' east apart, at 49.38° north.
    assert samples[0].speed_mps == pytest.approx(math.hypot(0.00073 * 1853.6, 0.00075 * 1210.3) / 0.5, rel=1e-3)
    assert len(samples) == 2994
    assert all(1.1 < sample.speed_mps < 3.5 for sample in samples)


@pytest.mark.parametrize("order", ["rmc gga vtg", "gga vtg rmc", "vtg gga", "gga vtg", "gga gll rmc"])
def test_each_fix_yields_one_sample_with_its_timestamp(order, parse_log):
    def format_fix(step):
        at_s, speed_mps, position = 100 + step / 10, 2 + step / 10, format_position(step)
        gll = format_sentence(f"GPGLL,{position},{format_utc(at_s)},A,A")
        sentences = {
            "rmc": format_rmc(at_s, speed_mps, 10, position),
            "gga": format_gga(at_s, position),
            "vtg": format_vtg(3.6 * speed_mps),
            "gll": gll,
        }
        return [sentences[sentence_type] for sentence_type in order.split()]

    expected = pytest.approx([value for step in range(5) for value in (step / 10, 2 + step / 10)], abs=1e-3)
    recorded = parse_log([line for step in range(5) for line in format_fix(step)])
    live = parse_stream((step / 10 + i / 50, line) for step in range(5) for i, line in enumerate(format_fix(step)))
    for samples in (recorded, live):
        assert [value for sample in samples for value in (sample.measured_s, sample.speed_mps)] == expected


def test_vtg_alone_yields_speed():
    assert [
        sample.speed_mps for sample in parse_stream([(0, format_vtg(7.2)), (0.2, format_vtg(3.6))])
    ] == pytest.approx([2, 1])


@pytest.mark.parametrize(
    "transform",
    [
        lambda line: line[1:],
        lambda line: line.replace(b"\r\n", b"\r"),
        lambda line: line.replace(b"\r\n", b"\n\n"),
        lambda line: b"\xef\xbb\xbf12:00:01 " + line,
        lambda line: b"\xb5b\x01\x07$\x00\xfe" + line,
        lambda line: line + line.replace(b"3.888", b"9.888"),
    ],
)
def test_logger_artifacts_are_tolerated(transform, parse_log):
    lines = [format_rmc(step, 2).encode() for step in range(3)]
    assert parse_log(b"".join(map(transform, lines)).rstrip()) == parse_log(b"".join(lines))


@pytest.mark.parametrize(
    "lines",
    [
        [format_rmc(1, 2, status="V"), format_vtg(7.2)],
        [format_gga(1, format_position(), quality=0), format_vtg(7.2)],
        [format_gga(1, format_position(), quality=8), format_rmc(1, 2)],
        [format_vtg(7.2, "N")],
        [format_sentence("GPRMC,000001.00,A,4500.0,N,00700.0,E,,,010625,,,A")],
        [format_sentence("GPRMC,000001.00,A,4500.0,N,00700.0,E,nan,,010625,,,A")],
    ],
)
def test_invalid_fix_yields_no_speed(lines):
    assert parse_stream((0, line) for line in lines) == []


@given(st.sampled_from(["RMC", "VTG", "GGA", "GNS", "GLL", "HDT", "THS", "ROT", "GST", "GSA", "ZDA"]), st.data())
def test_malformed_fields_never_raise(sentence_type, data):
    field_values = st.sampled_from(["", "A", "N", "1", "-1", "1e999", "inf", "999999.99", "4500.1", "120000", ".", "x"])
    assembler = FixAssembler(NmeaConfig(source="nmea", udp=1), 0)
    for step in range(4):
        if sentence := parse_sentence(
            format_sentence(",".join(["GP" + sentence_type, *data.draw(st.lists(field_values, max_size=15))])).encode()
        ):
            assert all(math.isfinite(reading.measured_s) for reading in assembler.add_sentence(sentence, step, step))


def test_receiver_clock_removes_arrival_jitter():
    delays_s = [0.0, 0.06, 0.01, 0.09, 0.03]
    samples = parse_stream(
        (50 + step / 10 + delay_s, format_rmc(step / 10, 2)) for step, delay_s in enumerate(delays_s)
    )
    assert [sample.measured_s for sample in samples] == pytest.approx([50, 50.1, 50.2, 50.3, 50.4])


def test_repeated_fix_is_ignored():
    repeated_arrivals = [(step / 10, line) for step in range(40) for line in (format_vtg(7.2), format_rmc(7, 2))]
    assert [
        sample.at_s for sample in parse_stream([*repeated_arrivals, (4.0, format_rmc(11, 2))]) if sample.at_s > 1.25
    ] == [4.0]


@pytest.mark.parametrize(("decimal_count", "tolerance_mps"), [(7, 0.01), (5, 0.1), (4, 0.12)])
def test_coarse_positions_use_a_longer_baseline(decimal_count, tolerance_mps, parse_log):
    samples = parse_log(
        format_gga(86397 + step / 10, format_position(0.12 * step, -0.16 * step, decimal_count)) for step in range(80)
    )
    assert max(abs(sample.speed_mps - 2) for sample in samples) < tolerance_mps
    assert samples[-1].at_s == pytest.approx(7.9)


def test_position_jump_at_quality_change_is_ignored(parse_log):
    lines = [
        format_gga(step / 5, format_position(0.4 * step + 0.8 * (step >= 5)), quality=4 if step >= 5 else 1)
        for step in range(10)
    ]
    assert all(sample.speed_mps == pytest.approx(2, abs=0.01) for sample in parse_log(lines))


def test_positions_include_course_and_lag(tmp_path):
    (tmp_path / "a").write_text(format_rmc(0, 2, 123.4, format_position(111.13178)) + format_rmc(5, 0, 77))
    readings = open_source({"source": "nmea", "path": tmp_path / "a", "lag_ms": 100}).generate_readings(0.0)
    moving, stationary = (reading for reading in readings if isinstance(reading, Position))
    assert (moving.latitude_deg, moving.longitude_deg) == pytest.approx((45.001, 7))
    assert (moving.measured_s, moving.course_deg, stationary.course_deg) == (-0.1, 123.4, None)


@pytest.mark.parametrize("noise_mps", [0.03, 0.05])
def test_noise_at_rest_reads_zero(noise_mps, parse_log):
    samples = parse_log(simulate_nmea(Drive([(0, 0)], 300), noise_mps=noise_mps))
    assert {sample.speed_mps for sample in samples} == {0}


def test_low_speed_is_not_classified_as_noise(parse_log):
    samples = parse_log(simulate_nmea(Drive([(0, 0), (1, 0), (2, 0.28)], 20), noise_mps=0.03))
    assert all(sample.speed_mps > 0.1 for sample in samples if sample.at_s > 2.5)


@pytest.mark.parametrize("extra", [None, "HDT"])
@pytest.mark.parametrize("seed", range(5))
def test_reversing_reads_negative(extra, seed, parse_log):
    for sample in parse_log(simulate_nmea(REVERSING_DRIVE, noise_mps=0.03, extra=extra, seed=seed)):
        assert sample.speed_mps == pytest.approx(REVERSING_DRIVE.get_speed_mps(sample.measured_s), abs=0.5)
        assert sample.speed_mps <= 0 or REVERSING_DRIVE.get_speed_mps(sample.measured_s) > 0


def test_reverse_detection_can_be_disabled(parse_log):
    assert min(sample.speed_mps for sample in parse_log(simulate_nmea(REVERSING_DRIVE), detect_reverse=False)) == 0


def test_a_headland_turn_is_not_reversing(parse_log):
    drive = Drive([(0, 2), (2, 0.6)], 14, [(3, 0), (3.5, 25), (10.2, 25), (10.7, 0)])
    assert min(sample.speed_mps for sample in parse_log(simulate_nmea(drive, noise_mps=0.03))) > 0.4


def test_initial_reverse_is_corrected(parse_log):
    drive = Drive([(0, -1), (5, -1), (7, 3)], 30)
    assert all(sample.speed_mps > 0 for sample in parse_log(simulate_nmea(drive)) if sample.at_s > 16)


def test_heading_sets_the_sign_immediately_for_any_antenna_offset(parse_log):
    lines = [line for step in range(5) for line in (format_sentence("GPTHS,90.0,A"), format_rmc(step / 10, 1, 180))]
    assert all(sample.speed_mps < 0 and sample.signed for sample in parse_log(lines, heading_offset_deg=90))
    assert all(sample.speed_mps > 0 and sample.signed for sample in parse_log(lines, heading_offset_deg=-90))


@pytest.mark.parametrize(("extra", "noise_dps"), [("ROT", 0.11), ("HDT", 0.3), (None, 0.5)])
def test_yaw_rate_and_its_reported_noise(extra, noise_dps, parse_log):
    drive = Drive([(0, 2)], 10, [(0, -6)])
    samples = [sample for sample in parse_log(simulate_nmea(drive, noise_mps=0.03, extra=extra)) if sample.at_s > 2.5]
    yaw_rates_dps = np.degrees([sample.yaw_rate_rps for sample in samples])
    assert mean(yaw_rates_dps) == pytest.approx(-6, abs=0.2)
    assert yaw_rates_dps.std() / 1.5 < math.degrees(samples[-1].yaw_rate_noise_rps) < noise_dps
