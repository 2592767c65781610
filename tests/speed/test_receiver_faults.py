"""Outages, position jumps and wrong fields of a GNSS receiver, and the sentences of AgOpenGPS boards."""

import numpy as np
import pytest

from benchmarks.speed_scenes import KNOT_MPS, format_gga, format_position, format_rmc, format_sentence, format_utc
from sprayerd.core.events import Position
from sprayerd.simulation.drive import Drive
from tests.speed.senders import open_source, read_samples


@pytest.fixture
def read_log(tmp_path):
    def read_lines(lines):
        (tmp_path / "a.nmea").write_text("".join(lines))
        return read_samples({"source": "nmea", "path": tmp_path / "a.nmea"})

    return read_lines


def format_panda(at_s, position, speed_mps, quality=4, name="PANDA", heading="65535"):
    knots = "" if speed_mps is None else f"{speed_mps / KNOT_MPS:.3f}"
    return format_sentence(f"{name},{format_utc(at_s)},{position},{quality},12,0.8,100.0,1.0,{knots},{heading},0,0,0")


def format_fix(names, at_s, north_m, speed_mps, course_deg=0.0, is_valid=True):
    position = format_position(north_m) if is_valid else ",,,"
    vtg_fields = f"{course_deg},T,,M,,N,{3.6 * speed_mps:.3f},K,A" if is_valid else ",T,,M,,N,,K,N"
    sentences = {
        "GGA": format_gga(at_s, position, int(is_valid)),
        "GLL": format_sentence(f"GNGLL,{position},{format_utc(at_s)},{'A,A' if is_valid else 'V,N'}"),
        "VTG": format_sentence(f"GPVTG,{vtg_fields}"),
        "RMC": format_rmc(at_s, speed_mps, course_deg, position, "A" if is_valid else "V"),
        "PANDA": format_panda(at_s, position, speed_mps, int(is_valid)),
    }
    return "".join(sentences[name] for name in names.split())


@pytest.mark.parametrize("names", ["GGA VTG", "VTG GGA", "GGA RMC", "GLL VTG", "GGA", "GLL", "PANDA"])
@pytest.mark.parametrize("is_silent", [False, True])
def test_speed_is_correct_after_an_outage_with_a_position_jump(names, is_silent, read_log):
    rng = np.random.default_rng(0)
    for interval_s, speed_mps in ((1.0, 2.0), (0.1, 2.0), (0.2, 0.8)):
        outages = [range(12, 15), range(20, 24), range(25, 28), range(35, 60)]
        lines, offset_m = [], 0.0
        for index in range(70):
            is_valid = not any(index in outage for outage in outages)
            offset_m = offset_m if is_valid else rng.uniform(-12, 12)
            if is_valid or not is_silent:
                at_s = index * interval_s
                lines.append(format_fix(names, at_s, speed_mps * at_s + offset_m, speed_mps, is_valid=is_valid))
        speeds_mps = [sample.speed_mps for sample in read_log(lines) if sample.at_s > 9.5 * interval_s]
        assert len(speeds_mps) >= 16
        assert speeds_mps == pytest.approx([speed_mps] * len(speeds_mps), abs=0.02)


@pytest.mark.parametrize("offset_indices", [range(20, 21), range(20, 40)], ids=["outlier", "step"])
def test_position_jump_within_a_fix_is_not_speed(offset_indices, read_log):
    lines = [format_fix("GGA", index / 10, 0.2 * index + (index in offset_indices), 2) for index in range(40)]
    samples = [sample for sample in read_log(lines) if sample.at_s > 1]
    assert [sample.speed_mps for sample in samples] == pytest.approx([2] * len(samples), abs=0.02)
    assert max(np.diff([sample.at_s for sample in samples])) < samples[-1].timeout_s


def test_u_turn_in_an_outage_is_not_reverse(read_log):
    outward = [format_fix("RMC", at_s, 2 * at_s, 2) for at_s in range(5)]
    back = [format_fix("RMC", at_s, 38 - 2 * at_s, 2, 180) for at_s in range(15, 20)]
    assert [round(sample.speed_mps, 2) for sample in read_log(outward + back)] == [2] * 10


@pytest.mark.parametrize("names", ["RMC", "GGA VTG", "VTG GGA", "PANDA"])
def test_positions_override_a_speed_field_of_zero(names, read_log):
    lines = [format_fix(names, index / 10, 0.2 * index, 2 * (index < 20)) for index in range(60)]
    assert {round(sample.speed_mps, 1) for sample in read_log(lines) if sample.at_s > 3.25} == {2}


def test_positions_override_a_reversed_course(read_log):
    lines = [format_fix("RMC", index / 10, 0.2 * index, 2, 180 * (20 < index < 40)) for index in range(60)]
    assert {round(sample.speed_mps, 1) for sample in read_log(lines)} == {2}


@pytest.mark.parametrize(("name", "heading"), [("PANDA", "65535"), ("PANDA", "1800"), ("PAOGI", "0.00")])
def test_agopengps_sentence_gives_speed_and_direction(name, heading, read_log, tmp_path):
    drive = Drive([(0, 2), (4, 2), (6, -1.5), (9, -1.5), (11, 2)], 14)
    lines = [
        format_panda(
            at_s, format_position(drive.to_field_frame(at_s, 0, 0)[0]), abs(drive.get_speed_mps(at_s)), 4, name, heading
        )
        for at_s in np.arange(0, 14, 0.1)
    ]
    samples = [sample for sample in read_log(lines) if abs(drive.get_speed_mps(sample.at_s)) > 1]
    assert [sample.speed_mps for sample in samples] == pytest.approx(
        [drive.get_speed_mps(sample.at_s) for sample in samples], abs=0.01
    )
    readings = open_source({"source": "nmea", "path": tmp_path / "a.nmea"}).generate_readings(0)
    fix = next(reading for reading in readings if isinstance(reading, Position))
    assert (fix.latitude_deg, fix.accuracy_m) == pytest.approx((45, 0.016))


def test_agopengps_sentence_without_speed_uses_positions_and_a_wrong_checksum_is_skipped(read_log):
    lines = [format_panda(at_s, format_position(2 * at_s), None) for at_s in range(5)]
    lines.append(format_panda(5, format_position(10), 9).replace(",12,", ",13,"))
    assert [round(sample.speed_mps, 2) for sample in read_log(lines)] == [2] * 4
