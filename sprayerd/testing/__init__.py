"""Contract suites for back ends. Subclass one in a pytest module and define its fixtures (docs/plugins.md)."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.input_contracts", f"{__name__}.valve_contract")

from sprayerd.testing.input_contracts import CameraSourceContract, DetectorContract, SpeedSourceContract  # noqa: E402
from sprayerd.testing.valve_contract import DriverHarness, ValveDriverContract  # noqa: E402

__all__ = ["CameraSourceContract", "DetectorContract", "DriverHarness", "SpeedSourceContract", "ValveDriverContract"]
