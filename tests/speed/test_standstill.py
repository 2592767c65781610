"""A receiver that drifts at a standstill reads zero, and a slow or accelerating machine does not."""

import numpy as np
import pytest

from benchmarks.speed_scenes import format_gga, format_position, format_rmc, format_sentence
from tests.speed.senders import read_samples

RECEIVERS = ["rmc", "no course", "frozen course", "gga", "vtg", "vtg gga"]


def format_fix(receiver, time_s, position, velocity):
    position_text, course_deg = format_position(position.real, position.imag), np.angle(velocity, deg=True) % 360
    vtg = format_sentence(f"GPVTG,{course_deg:.2f},T,,M,,N,{3.6 * abs(velocity):.3f},K,A") if "vtg" in receiver else ""
    if receiver == "vtg":
        return vtg + format_sentence(f"GPGLL,,,,,{format_gga(time_s, position_text).split(',')[1]},A,A")
    if "gga" in receiver:
        return vtg + format_gga(time_s, position_text, quality=1)
    return format_rmc(
        time_s, abs(velocity), {"no course": None, "frozen course": 40.0}.get(receiver, course_deg), position_text
    )


def simulate_speeds(path, receiver, rate_hz, knots, noise_mps, jitter_m, seed=0, drift_s=0.0):
    """Return the times, true speeds and reported speeds of a drive north-east through `knots` of time and speed.

    `noise_mps` applies at rest, and is correlated over `drift_s`; in motion the noise is 0.03 m/s at most.
    """
    rng, heading = np.random.default_rng(seed), np.exp(0.7j)
    times_s = np.arange(0, knots[-1][0], 1 / rate_hz)
    true_mps = np.interp(times_s, *np.transpose(knots))
    travel_m = (np.cumsum(true_mps) - true_mps / 2) / rate_hz
    correlation, noise, lines = np.exp(-1 / rate_hz / drift_s) if drift_s else 0.0, 0j, []
    for time_s, speed_mps, distance_m in zip(times_s, true_mps, travel_m, strict=True):
        noise = correlation * noise + np.sqrt(1 - correlation**2) * complex(*rng.normal(size=2))
        velocity = speed_mps * heading + noise * (min(noise_mps, 0.03) if speed_mps else noise_mps)
        position = distance_m * heading + complex(*rng.normal(0, jitter_m, 2))
        lines.append(format_fix(receiver, time_s, position, velocity))
    path.write_text("".join(lines))
    samples = read_samples({"source": "nmea", "path": path})
    times_s = np.array([sample.measured_s for sample in samples])
    return times_s, np.interp(times_s, *np.transpose(knots)), np.array([sample.speed_mps for sample in samples])


@pytest.mark.parametrize("receiver", RECEIVERS)
@pytest.mark.parametrize("rate_hz", [1, 10])
@pytest.mark.parametrize(("noise_mps", "jitter_m", "drift_s"), [(0.1, 0.02, 0), (0.15, 0.06, 0), (0.2, 0.05, 0.3)])
def test_drift_at_a_standstill_reads_zero(tmp_path, receiver, rate_hz, noise_mps, jitter_m, drift_s):
    arguments = receiver, rate_hz, [(0, 0), (20, 0)], noise_mps, jitter_m
    *_, speeds_mps = simulate_speeds(tmp_path / "a.nmea", *arguments, drift_s=drift_s)
    assert len(speeds_mps) >= 18 * rate_hz and not speeds_mps.any()


@pytest.mark.parametrize("receiver", RECEIVERS)
@pytest.mark.parametrize(("rate_hz", "max_delay_s"), [(1, 4), (10, 2)])
def test_low_speed_after_drift_is_detected(tmp_path, receiver, rate_hz, max_delay_s):
    knots = [(0, 0), (10, 0), (10.1, 0.3), (20, 0.3)]
    times_s, _, speeds_mps = simulate_speeds(tmp_path / "a.nmea", receiver, rate_hz, knots, 0.03, 0.005)
    assert not speeds_mps[times_s <= 10].any()
    assert speeds_mps[times_s > 10 + max_delay_s] == pytest.approx(0.3, abs=0.13)


@pytest.mark.parametrize("receiver", RECEIVERS)
@pytest.mark.parametrize("rate_hz", [1, 10])
def test_start_and_stop_are_detected_despite_drift(tmp_path, receiver, rate_hz):
    knots = [(0, 0), (10, 0), (12, 2), (20, 2), (22, 0), (30, 0)]
    times_s, _, speeds_mps = simulate_speeds(tmp_path / "a.nmea", receiver, rate_hz, knots, 0.12, 0.02)
    assert (speeds_mps[(times_s > 11.3) & (times_s < 21.3)] > 0).all()
    assert not speeds_mps[(times_s <= 10) | (times_s > 23)].any()


@pytest.mark.parametrize("rate_hz", [1, 5, 10])
@pytest.mark.parametrize("course_deg", [None, 80])
@pytest.mark.parametrize("outlier_mps", [0.7, 1.2, 3])
def test_one_outlier_is_not_motion(tmp_path, rate_hz, course_deg, outlier_mps):
    lines = [format_rmc(index / rate_hz, outlier_mps * (index == 30), course_deg) for index in range(40)]
    (tmp_path / "a.nmea").write_text("".join(lines))
    assert {sample.speed_mps for sample in read_samples({"source": "nmea", "path": tmp_path / "a.nmea"})} == {0}


@pytest.mark.parametrize("receiver", ["rmc", "gga", "vtg"])
@pytest.mark.parametrize(("rate_hz", "scale"), [(10, 1), (5, 1), (1, 4), (10, 4)])
def test_smooth_drift_with_a_course_reads_zero(tmp_path, receiver, rate_hz, scale):
    """Up to 0.21 m/s, within 0.19 m times `scale`, with positions that agree with the velocity."""
    lines = []
    for time_s in np.arange(0, 40, 1 / rate_hz):
        phases = np.array([1.2, 0.9]) * time_s / scale + [0, 1]
        position = complex(*(scale * np.array([0.15, 0.12]) * np.sin(phases)))
        lines.append(format_fix(receiver, time_s, position, complex(*([0.18, 0.108] * np.cos(phases)))))
    (tmp_path / "a.nmea").write_text("".join(lines))
    assert {sample.speed_mps for sample in read_samples({"source": "nmea", "path": tmp_path / "a.nmea"})} == {0}


@pytest.mark.parametrize("receiver", ["rmc", "gga", "vtg", "vtg gga"])
@pytest.mark.parametrize("rate_hz", [1, 5, 10])
@pytest.mark.parametrize("seed", range(3))
def test_stop_and_go_drives_lose_no_motion(tmp_path, receiver, rate_hz, seed):
    rng, knots = np.random.default_rng(seed), [(0, 2), (8, 2), (10, 0)]
    for _ in range(6):
        speed_mps = rng.uniform(1.2, 2.5) * rng.choice([1, 1, -1])
        durations_s = [rng.uniform(0.2, 4), abs(speed_mps) / rng.uniform(0.4, 1.5), rng.uniform(1, 4), 2]
        knots += zip(knots[-1][0] + np.cumsum(durations_s), [0, speed_mps, speed_mps, 0], strict=True)
    _, true_mps, speeds_mps = simulate_speeds(tmp_path / "a.nmea", receiver, rate_hz, knots, 0.03, 0.005, seed)
    lost_m = np.where(speeds_mps == 0, abs(true_mps), 0) / rate_hz
    max_lost_per_start_m = 0.55 if rate_hz == 1 else 0.3
    assert lost_m.sum() < 6 * max_lost_per_start_m
    assert (speeds_mps * true_mps > 0)[abs(true_mps) > 1.1].all()


def test_reversal_with_short_stops_is_tracked_at_1_hz(tmp_path):
    knots = list(
        zip([0, 12.2, 14.2, 15.2, 19.2, 22.2, 26.2, 27.2, 31.2, 40], [2, 2, 0, 0, -2, -2, 0, 0, 2, 2], strict=True)
    )
    _, true_mps, speeds_mps = simulate_speeds(tmp_path / "a.nmea", "rmc", 1, knots, 0.03, 0.005)
    assert speeds_mps == pytest.approx(true_mps, abs=0.5)


@pytest.mark.parametrize("receiver", RECEIVERS)
@pytest.mark.parametrize("rate_hz", [1, 5, 10])
@pytest.mark.parametrize("speed_mps", [0.2, 0.4, 0.8])
def test_drift_delays_detection_by_a_bounded_distance(tmp_path, receiver, rate_hz, speed_mps):
    knots = [(0, 0), (15, 0), (16, speed_mps), (35, speed_mps)]
    _, true_mps, speeds_mps = simulate_speeds(tmp_path / "a.nmea", receiver, rate_hz, knots, 0.15, 0.005)
    assert true_mps[speeds_mps == 0].sum() / rate_hz < 1.8 + 2 * speed_mps / rate_hz


@pytest.mark.parametrize("seed", range(8))
def test_position_jitter_is_not_motion_from_the_first_fix(tmp_path, seed):
    *_, speeds_mps = simulate_speeds(tmp_path / "a.nmea", "gga", 5, [(0, 0), (5, 0)], 0, 0.15, seed)
    assert len(speeds_mps) >= 15 and not speeds_mps.any()


@pytest.mark.parametrize("rate_hz", [1, 10])
@pytest.mark.parametrize("phase_rad", range(6))
def test_drift_after_braking_reads_zero(tmp_path, rate_hz, phase_rad):
    """The machine stops at 7 s, and the receiver drifts at 0.18 m/s on a circle of 0.6 m radius throughout."""
    lines = []
    for time_s in np.arange(0, 20, 1 / rate_hz):
        speed_mps, drift = np.interp(time_s, [5, 7], [2, 0]), 0.6 * np.exp(1j * (0.3 * time_s + phase_rad))
        travel_m = 2 * min(time_s, 5) + 2 - speed_mps**2 / 2
        lines.append(format_fix("rmc", time_s, travel_m + drift, speed_mps + 0.3j * drift))
    (tmp_path / "a.nmea").write_text("".join(lines))
    samples = read_samples({"source": "nmea", "path": tmp_path / "a.nmea"})
    assert all(sample.speed_mps for sample in samples if sample.at_s < 6.5)
    assert {sample.speed_mps for sample in samples if sample.at_s >= 7} == {0}
