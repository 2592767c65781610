"""Builds the guest's disk and its read-only /mnt. Only Debian's package scripts run under emulation here."""

import hashlib
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.request import urlretrieve

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
RELEASED_COMMIT = "03c3839"
PYTHON_VERSION = (CHECKOUT / ".python-version").read_text().strip()
SYSTEM_PYTHON_VERSION = "3.11"  # Debian 12's, on which the released version runs
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
PACKAGES = "systemd,systemd-sysv,udev,dbus,kmod,zstd,ca-certificates,python3-venv,procps,v4l-utils,iproute2,can-utils"
# An initramfs with every driver takes many minutes to build under emulation.
INITRAMFS_HOOK = r"""cd "$1"; mkdir -p etc/initramfs-tools/conf.d usr/share/initramfs-tools/modules.d
printf 'MODULES=list\nCOMPRESSLEVEL=1\n' >etc/initramfs-tools/conf.d/guest
printf 'virtio_pci\nvirtio_blk\next4\ncrc32c_generic\n' >usr/share/initramfs-tools/modules.d/guest"""
FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\nshare /mnt 9p trans=virtio,ro,msize=512000,cache=loose 0 0\n",
    "etc/modules-load.d/vivid.conf": "vivid\n",
    "etc/modprobe.d/vivid.conf": "options vivid node_types=0x1 num_inputs=1 input_types=0\n",
    # Like an adapter, vcan0 is down when it appears.
    "etc/systemd/system/bench-shell.service": (
        "[Service]\nRestart=always\nRestartSec=2\nExecStartPre=-/bin/ip link add vcan0 type vcan\n"
        "ExecStart=/bin/bash -c 'exec bash <>/dev/virtio-ports/shell >&0 2>&0'\n"
    ),
}


def extract_commit(commit, output_directory):
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    subprocess.run(["tar", "-x", "-C", output_directory], input=archive, check=True)


def list_pip_arguments(checkout, machine, python_version):
    """pip evaluates markers for the host, so the guest's requirements are selected here."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    return [
        "--only-binary=:all:",
        f"--python-version={python_version}",
        *(f"--platform=manylinux{glibc}_{machine}" for glibc in ["2014", *(f"_2_{minor}" for minor in range(17, 37))]),
        *(
            requirement.name + str(requirement.specifier)
            for requirement in map(Requirement, project["dependencies"])
            if not requirement.marker or requirement.marker.evaluate({"platform_machine": machine})
        ),
    ]


def build_disk(directory, architecture):
    """Reuse an earlier run's files in `directory`. The released version's dependencies are already on the disk."""
    rootfs, disk = directory / "base", directory / "disk"
    if not rootfs.exists():
        options = [f"--architectures={architecture}", f"--essential-hook={INITRAMFS_HOOK}"]
        packages = f"--include={PACKAGES},linux-image-{architecture}"
        subprocess.run(["mmdebstrap", "--variant=apt", *options, packages, "bookworm", rootfs], check=True)
    site_packages = rootfs / f"opt/sprayerd/lib/python{SYSTEM_PYTHON_VERSION}/site-packages"
    if not site_packages.exists():
        arguments = list_pip_arguments(directory / "share/released", MACHINES[architecture], SYSTEM_PYTHON_VERSION)
        pip = [sys.executable, "-m", "pip", "--python=/usr/bin/python3", "--quiet"]
        subprocess.run([*pip, "install", "--target", site_packages, *arguments], check=True)
    if not disk.exists():
        for name, text in FILES.items():
            (rootfs / name).write_text(text)
        subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", rootfs, disk, "8G"], check=True)


def populate_share(directory, architecture):
    """Write three checkouts, wheels in place of PyPI, and the archive of Python that uv will install."""
    share_directory, machine = directory / "share", MACHINES[architecture]
    for name, commit in (("checkout", "HEAD"), ("broken", "HEAD"), ("released", RELEASED_COMMIT)):
        extract_commit(commit, share_directory / name)
    with (share_directory / "broken/sprayerd/daemon/main_loop.py").open("a") as module:
        module.write("\ndel Daemon.run\n")
    arguments = list_pip_arguments(share_directory / "checkout", machine, PYTHON_VERSION)
    download = [sys.executable, "-m", "pip", "--quiet", "download", "--dest", share_directory / "wheels"]
    subprocess.run([*download, *arguments, "setuptools", "uv"], check=True)
    archive = share_directory / "python.tar.gz"
    if not archive.exists():
        download_python(directory / "uv", machine, archive)
    major, minor = map(int, PYTHON_VERSION.split("."))
    entry = {"name": "cpython", "arch": {"family": machine, "variant": None}, "os": "linux", "libc": "gnu"}
    entry |= {"major": major, "minor": minor, "patch": 0, "prerelease": "", "variant": None}
    entry |= {"url": "file:///mnt/python.tar.gz", "sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    (share_directory / "python.json").write_text(json.dumps({"python": entry}))


def download_python(uv_directory, machine, output_path):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "install", "--target", uv_directory, "uv"], check=True)
    options = ["--only-downloads", "--all-arches", "--output-format=json"]
    request = f"cpython-{PYTHON_VERSION}-linux-{machine}-gnu"
    listing = subprocess.check_output([uv_directory / "bin/uv", "python", "list", *options, request])
    urlretrieve(json.loads(listing)[0]["url"], output_path)
