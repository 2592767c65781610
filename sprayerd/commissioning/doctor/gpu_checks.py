"""Finds why an NVIDIA GPU is not used."""

import re
import shlex
import sys

from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.host import INSTALL_COMMAND, Host

SUBJECT = "Providers"
MIN_CUDA_L4T_RELEASE = 38  # JetPack 7
# The limits of CUDA 13.
MIN_DRIVER_VERSION = 580
MIN_COMPUTE_CAPABILITY = 7.5
GPU_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")
CPU_SETTING = 'set provider = "cpu" under [detector]'
GPU_OK_RESULT = DiagnosticResult("ok", SUBJECT, "a convolution ran on the NVIDIA GPU")


def check_gpu(host: Host, provider: str = "auto") -> DiagnosticResult:
    try:
        from sprayerd.detectors.model import gpu
    except (ImportError, OSError) as error:
        return DiagnosticResult("problem", SUBJECT, f"onnxruntime cannot load: {error}", f"Run {INSTALL_COMMAND}.")
    if provider == "cpu":
        return DiagnosticResult("ok", SUBJECT, 'models run on the cpu, as provider = "cpu" requests')
    if not gpu.is_gpu_present(host.root):
        if provider == "auto":
            return DiagnosticResult("ok", SUBJECT, "models run on the cpu; there is no NVIDIA GPU")
        return DiagnosticResult("warning", SUBJECT, "there is no NVIDIA GPU", f'Remove provider = "{provider}".')
    if not (error_message := gpu.find_cuda_error()):
        return GPU_OK_RESULT
    if l4t_release := host.get_l4t_release():
        cause, fix = _diagnose_jetson(l4t_release, error_message)
    else:
        drivers = [(path / "driver").resolve().name for path in gpu.list_discrete_gpus(host.root)]
        cause, fix = _diagnose_pc(host, drivers, error_message)
    return DiagnosticResult("warning", SUBJECT, f"the NVIDIA GPU is unused: {cause}", fix)


def _diagnose_jetson(l4t_release: int, error_message: str) -> tuple[str, str]:
    if l4t_release < MIN_CUDA_L4T_RELEASE:
        cause = f"Jetson Linux {l4t_release} predates JetPack 7, and onnxruntime for this Python needs CUDA 13"
        return cause, f"Flash JetPack 7.2 or later, then run {INSTALL_COMMAND}. To stay on the CPU, {CPU_SETTING}."
    if "has no CUDA" in error_message:
        return error_message, f"Run {INSTALL_COMMAND}, which selects onnxruntime-gpu."
    if "cannot open shared object" in error_message:
        return error_message, "`sudo apt install nvidia-jetpack-runtime`"
    return error_message, "`sudo usermod -aG video,render $USER`, then log in again."


def _diagnose_pc(host: Host, drivers: list[str], error_message: str) -> tuple[str, str]:
    driver_fix = (
        f"`sudo apt install nvidia-driver-{MIN_DRIVER_VERSION}-open`, then reboot."
        if "ubuntu" in host.read_text("etc/os-release")
        else "Add NVIDIA's CUDA repository for Debian, run `sudo apt install nvidia-open`, then reboot."
    )
    output = host.run_command(*GPU_QUERY)
    if "version mismatch" in output:
        return "its driver was upgraded since the last boot", "`sudo reboot`"
    if not (match := re.match(r"(.+), (\d+\.\d+), (\d+)\.", output)):
        if "nouveau" in drivers:
            return "it has the nouveau driver, which has no CUDA", driver_fix
        return "NVIDIA's driver is not running", driver_fix
    if float(match[2]) < MIN_COMPUTE_CAPABILITY:
        cause = f"the {match[1]} has compute capability {match[2]}, and CUDA 13 needs {MIN_COMPUTE_CAPABILITY}"
        return cause, f"Fit a GTX 16 series or RTX card, or {CPU_SETTING}."
    if int(match[3]) < MIN_DRIVER_VERSION:
        return f"its driver is version {match[3]}, and CUDA 13 needs {MIN_DRIVER_VERSION}", driver_fix
    if error_message.startswith("libcuda.so"):
        return error_message, driver_fix
    if "cannot open shared object" in error_message:
        python = "sudo " * sys.prefix.startswith("/opt/") + shlex.quote(sys.executable)
        return error_message, f"`{python} -m pip install 'onnxruntime-gpu[cuda,cudnn]'`"
    if not (host.root / "dev/nvidia-uvm").exists():
        return "nvidia-uvm is not loaded", "`sudo modprobe nvidia-uvm`"
    return error_message, "`sudo reboot`"
