"""The Makefile, with stubs in place of the interpreters."""

import shutil
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Creates an environment whose programs print the name of the interpreter that created it.
INTERPRETER_STUB = """#!/bin/sh
mkdir -p .venv/bin
for program in pip python sprayerd "${0##*/}"; do
    printf '#!/bin/sh\\necho "created by %s"\\n' "${0##*/}" > ".venv/bin/$program"
    chmod +x ".venv/bin/$program"
done
"""


def test_make_demo_uses_the_required_python_and_not_python3(tmp_path):
    version = (ROOT / ".python-version").read_text().strip()
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"] == f"=={version}.*"
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("python3", f"python{version}"):
        (tmp_path / name).write_text(INTERPRETER_STUB)
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    output = subprocess.check_output(["make", "--silent", "demo"], cwd=tmp_path, env=environment, text=True)
    assert set(output.splitlines()) == {f"created by python{version}"}
