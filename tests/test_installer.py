"""The installer's decisions, in a directory tree with a fake Python and systemctl. hil.systemd_guest uses real ones."""

import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from tests.commissioning.test_doctor import write_files
from tests.commissioning.test_doctor_platforms import JETPACK_6, JETPACK_7, PC

INSTALLER = Path(__file__).parents[1] / "deploy/install.sh"
UNITS = "etc/systemd/system"
CONFIG = {"etc/sprayerd/sprayerd.toml": "# the user's own"}
RELEASED = CONFIG | {
    "opt/sprayerd/version": "old",
    f"{UNITS}/sprayerd.service": "old",
    "var/lib/sprayerd/tank.json": "old",
}
PI = {"proc/device-tree/model": "Raspberry Pi 5 Model B Rev 1.0\0", "boot/firmware/config.txt": "[pi5]"}
FAKE_PYTHON = r"""#!/bin/bash
echo "$*" >>"$SPRAYERD_TEST_ROOT/log"
if [[ $2 == venv ]]; then
    mkdir -p "$3/bin" && ln -s "$0" "$3/bin/python" && touch "$3/pyvenv.cfg" && echo new >"$3/version"
    echo "#!$3/bin/python" >"$3/bin/pip" && chmod +x "$3/bin/pip"
fi
[[ $* != *" install "* || ! $FAIL_PIP ]]
"""
SCRIPT = r"""
source "$1"
log() { echo "$*" >>"$ROOT/log"; }
apt-get() { log apt-get "$@"; }
dpkg-query() { :; }; udevadm() { :; }; sync() { :; }; sleep() { :; }; journalctl() { :; }
systemctl() {
    log systemctl "$@"
    [[ $* == "start sprayerd" ]] || return 0
    [[ $(<"$VENV/version") == old || ! -d $STATE_DIRECTORY ]] || echo migrated >"$STATE_DIRECTORY/tank.json"
    [[ $WORKING_VERSIONS == *$(<"$VENV/version")* ]]
}
build_directory=$ROOT/build; rm -rf "$build_directory"; mkdir "$build_directory"
"""
INSTALL = (
    "install_system_packages; install_python; stage_program; stage_system_files; configure_kernel; upgrade_service"
)


def run_installer(root, files, command=INSTALL, **environment):
    python = "opt/sprayerd-python/cpython-3.14.1-linux/bin/python3.14"
    write_files(root, files | {python: FAKE_PYTHON, "usr/local/bin/other": ""})
    (root / python).chmod(0o755)
    environment = os.environ | {"SPRAYERD_TEST_ROOT": str(root), "WORKING_VERSIONS": "old new"} | environment
    return subprocess.run(
        ["bash", "-c", SCRIPT + command, "test", INSTALLER], env=environment, capture_output=True, text=True
    )


def read_text(root, path):
    return (root / path).read_text().strip()


@pytest.mark.parametrize(
    ("files", "expected_log", "expected_drop_ins", "expected_runtime_count"),
    [
        ({}, "/source\n", [], 2),
        (PC, "/source[cuda]\n", ["cuda.conf"], 2),
        (PI, "python3-picamera2", [], 2),
        (JETPACK_6, "python3-gi", ["argus.conf"], 2),
        (JETPACK_7 | PC, "nvidia-jetpack-runtime", ["argus.conf", "cuda.conf"], 1),
    ],
)
def test_platform_specific_packages_are_installed(
    tmp_path, files, expected_log, expected_drop_ins, expected_runtime_count
):
    result = run_installer(tmp_path, files)
    assert result.returncode == 0, result.stderr
    assert ("JetPack 7.2" in result.stderr) == (files == JETPACK_6)
    log = read_text(tmp_path, "log")
    assert expected_log in log
    assert "--only-binary=:all:" in log
    assert "gcc" not in log
    assert sorted(path.name for path in tmp_path.glob(f"{UNITS}/*.d/*")) == expected_drop_ins
    dependencies = tomllib.loads(read_text(tmp_path, "build/source/pyproject.toml"))["project"]["dependencies"]
    runtimes = [dependency for dependency in dependencies if dependency.startswith("onnxruntime")]
    assert len(runtimes) == expected_runtime_count
    assert expected_runtime_count == 2 or (runtimes[0].startswith("onnxruntime-gpu") and ";" not in runtimes[0])
    assert read_text(tmp_path, "opt/sprayerd/bin/pip") == f"#!{tmp_path}/opt/sprayerd/bin/python"
    assert "hwtimestamps=1" in read_text(tmp_path, "etc/modprobe.d/sprayerd.conf")


@pytest.mark.parametrize(
    ("environment", "expected_status", "expected_version"),
    [
        ({}, 0, "new"),
        ({"WORKING_VERSIONS": "old"}, 1, "old"),
        ({"WORKING_VERSIONS": ""}, 0, "new"),  # as when the valves are unplugged
        ({"FAIL_PIP": "1"}, 1, "old"),
    ],
)
def test_an_upgrade_ends_on_a_version_that_starts(tmp_path, environment, expected_status, expected_version):
    result = run_installer(tmp_path, RELEASED, **environment)
    assert (result.returncode, read_text(tmp_path, "opt/sprayerd/version")) == (expected_status, expected_version)
    is_old = expected_version == "old"
    assert (read_text(tmp_path, f"{UNITS}/sprayerd.service") == "old") == is_old
    assert (tmp_path / UNITS / "sprayerd-can.service").exists() != is_old
    assert not is_old or read_text(tmp_path, "var/lib/sprayerd/tank.json") == "old"
    assert ("systemctl stop" in read_text(tmp_path, "log")) != ("FAIL_PIP" in environment)
    assert read_text(tmp_path, "etc/sprayerd/sprayerd.toml") == "# the user's own"
    assert not (tmp_path / "etc/modprobe.d").exists()  # it would shift a calibrated camera's timestamps


def test_a_second_upgrade_keeps_plug_ins_and_can_be_rolled_back(tmp_path):
    assert run_installer(tmp_path, RELEASED | PI).returncode == 0
    for expected_version in ("old", "new"):
        assert run_installer(tmp_path, {}, "roll_back").returncode == 0
        assert read_text(tmp_path, "opt/sprayerd/version") == expected_version
    assert run_installer(tmp_path, {"opt/sprayerd/lib/plug_in.py": ""}).returncode == 0
    assert (tmp_path / "opt/sprayerd/lib/plug_in.py").exists()
    assert read_text(tmp_path, "boot/firmware/config.txt").count("strict_gpiod") == 1
