"""The fault matrix, with tolerances for CPU load. benchmarks.fault_matrix measures it."""

import pytest

from hil.bench import faults
from hil.bench.sprayer import SprayerHarness

TOLERANCE_S = 0.5
# These faults occur in the main process, independently of the driver.
BOARD_ONLY_ROWS = faults.SENSOR_ROWS + faults.NON_STOPPING_ROWS
CASES = [(row, driver) for row in faults.ROWS for driver in (["board"] if row in BOARD_ONLY_ROWS else row.drivers)]


@pytest.mark.parametrize(("row", "driver"), CASES, ids=[f"{row.name}-{driver}" for row, driver in CASES])
def test_fault(device_factory, tmp_path, monkeypatch, row, driver):
    # The service process does not depend on the driver, and its start-up is half of a case's CPU time.
    monkeypatch.setattr(SprayerHarness, "has_service_process", driver == "board")
    try:
        result = row.run(tmp_path, device_factory(driver, faults.VALVE_COUNT))
    except faults.ScenarioUnavailableError as reason:
        pytest.skip(str(reason))
    if result.closed_s is None:
        assert result.interruption_count <= 1  # a system-wide stall may expire one lease
    elif not result.intervention:
        assert result.closed_s < row.timeout_s + TOLERANCE_S
