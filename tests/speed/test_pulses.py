from itertools import pairwise

import numpy as np
import pytest
from gpiod.line import Edge

from sprayerd.config.speed import WheelConfig
from sprayerd.core.events import SpeedSample
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.simulation.drive import Drive
from sprayerd.speed.pulse_meter import PulseMeter
from tests.speed.senders import FakeGpioWheel, wait_until

STOP_AND_GO = Drive([(0, 3), (2, 3), (4, 0), (7, 0), (9, 2)], 12)


def simulate_samples(drive, pulses_per_m):
    """Sample the pulse count every 10 ms, the valve board's poll interval."""
    times_s = np.arange(0, drive.duration_s, 1e-4)
    counts = np.floor(drive.to_field_frame(times_s, 0, 0)[0] * pulses_per_m).astype(int)
    meter, samples, last_count = PulseMeter(WheelConfig(source="wheel", pulses_per_m=pulses_per_m), 0), [], 0
    for now_s, count in zip(times_s[::100], counts[::100], strict=True):
        samples.append(
            meter.add_count(count, times_s[np.searchsorted(counts, count)] if count != last_count else now_s, now_s)
        )
        last_count = count
    return list(filter(None, samples))


@pytest.mark.parametrize("pulses_per_m", [5, 20, 130, 2000])
def test_distance_is_accurate_across_a_stop(pulses_per_m):
    samples, odometry = simulate_samples(STOP_AND_GO, pulses_per_m), Odometry()
    for sample in samples:
        odometry.add_sample(sample)
    start_m, end_m = STOP_AND_GO.to_field_frame([samples[0].measured_s, samples[-1].measured_s], 0, 0)[0]
    assert odometry.motion.travel_m == pytest.approx(end_m - start_m, abs=0.02 + 1.5 / pulses_per_m)
    assert samples[0].speed_mps == pytest.approx(3, rel=0.01)
    assert all(sample.speed_mps == 0 for sample in samples if 4.6 < sample.at_s < 7)
    assert all(next_sample.at_s < sample.at_s + sample.timeout_s for sample, next_sample in pairwise(samples))


def test_sudden_stop_is_detected_within_200_ms():
    samples = simulate_samples(Drive([(0, 3), (1, 3), (1.001, 0)], 2), 20)
    assert next(sample.at_s for sample in samples if sample.speed_mps == 0) < 1.2


def test_speed_is_stable_at_low_pulse_rate():
    samples = [sample for sample in simulate_samples(Drive([(0, 0.28)], 8), 4) if sample.at_s > 2]
    assert [sample.speed_mps for sample in samples] == pytest.approx([0.28] * len(samples), rel=0.01)
    assert all(next_sample.at_s < sample.at_s + sample.timeout_s for sample, next_sample in pairwise(samples))


def test_isolated_pulse_at_rest_reads_zero():
    meter = PulseMeter(WheelConfig(source="radar", pulses_per_m=100), 0)
    samples = [meter.add_count(step // 80, step / 100, step / 100) for step in range(400)]
    assert {sample.speed_mps for sample in samples if sample} == {0}


def test_a_grounded_reverse_pin_reads_negative(monkeypatch, start_reader):
    wheel = FakeGpioWheel(monkeypatch)
    wheel.speed_mps, wheel.grounded_pins = 2.0, {5}
    reader = start_reader(wheel.table | {"reverse_pin": 5, "chip": "other"})
    wait_until(
        lambda: any(
            sample.speed_mps == pytest.approx(-2) and sample.signed for sample in reader.get_events(SpeedSample)
        )
    )
    request = wheel.requests[0]
    assert (request.path, request.config[17].edge_detection) == ("chip other", Edge.RISING)


@pytest.mark.parametrize(
    ("cycle", "speed_mps"),
    [("A+ B+ A- B-", 2), ("B+ A+ B- A-", -2), ("A+ A-", 0)],
    ids=["forward", "reverse", "vibration"],
)
def test_quadrature_sets_the_direction(cycle, speed_mps, monkeypatch, start_reader):
    class FakeQuadratureEncoder(FakeGpioWheel):
        def enqueue_due_edges(self):
            for pulse_s in self.generate_pulse_times_s(2.0):
                for name, level in cycle.split():
                    self.add_edge(17 if name == "A" else 18, level == "+", pulse_s)

    wheel = FakeQuadratureEncoder(monkeypatch)
    wheel.grounded_pins = {18}
    reader = start_reader(wheel.table | {"quadrature_pin": 18})
    samples = wait_until(lambda: reader.get_events(SpeedSample)[6:] and reader.get_events(SpeedSample))
    assert np.median([sample.speed_mps for sample in samples]) == pytest.approx(speed_mps)
