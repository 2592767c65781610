"""Read-only access to the computer's files and tools, for the diagnostics."""

import re
import subprocess
from pathlib import Path

COMMAND_TIMEOUT_S = 15
INSTALL_COMMAND = "`sudo deploy/install.sh`"


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root

    def read_text(self, path: str | Path) -> str:
        """`path` is relative to the root, or under it. An unreadable file reads as empty."""
        try:
            return (self.root / path).read_text(errors="replace").replace("\0", " ").strip()
        except OSError:
            return ""

    def run_command(self, *arguments: str) -> str:
        """Return the standard output, whatever the exit status, or "" if the command is missing or hangs."""
        try:
            return subprocess.run(
                arguments, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIMEOUT_S
            ).stdout.strip()
        except OSError, subprocess.TimeoutExpired:
            return ""

    def get_l4t_release(self) -> int | None:
        """Return the major release of Jetson Linux, or None on another computer. 36 is JetPack 6."""
        match = re.match(r"# R(\d+)", self.read_text("etc/nv_tegra_release"))
        return int(match[1]) if match else None
