import shutil

import pytest

TIMING_ARGUMENTS = ("timing", "--pass", "3.6,-70,140", "--pass", "10.8,10,200")
STEPS = [
    TIMING_ARGUMENTS,
    ("nozzles", "--order", "1,3,2"),
    ("nozzles", "--spots-m=-0.25,0.26,0"),
    ("speed", "--measured-m", 50, "--shown-m", 51.2),
]


@pytest.mark.parametrize("step", STEPS)
def test_identical_measurements_are_applied_once(harness, step):
    harness.edit_config('source = "fixed"\nkmh = 0', 'source = "nmea"\nport = "/dev/no-such-port"')
    harness.calibrate(*step, "--dry-run")
    backup_path, corrected_text = harness.calibrate(*step)["backup"], harness.config_path.read_text()
    harness.assert_rejected("already corrected", *step)
    shutil.copy(backup_path, harness.config_path)
    harness.calibrate(*step)
    assert harness.config_path.read_text() == corrected_text
    harness.calibrate(*step, "--again")
    assert harness.config_path.read_text() != corrected_text


def test_repeat_is_detected_despite_other_steps_and_number_formats(harness):
    harness.calibrate(*TIMING_ARGUMENTS)
    harness.calibrate("camera", "--ahead-m", 1.1)
    harness.assert_rejected("already corrected", "timing", "--pass", "10.80,10,200", "--pass", "3.6,-70.0,140")
    harness.calibrate("timing", "--pass", "3.6,-105,115", "--pass", "10.8,-100,120")


def test_idempotent_measurements_may_be_repeated(harness):
    for _ in range(2):
        harness.calibrate("nozzles", "--spots-m=-0.24,0.01,0.26")
        assert harness.config.nozzles.right_m == [-0.24, 0.01, 0.26]
