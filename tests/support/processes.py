"""Runs Python in a fresh process, for what depends on imports, peak memory or a process's death."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Unlike ru_maxrss, this peak is not inherited from the parent process.
PEAK_BYTES = """
def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
"""


def start_python(*sources, **variables):
    """Starts the joined sources with the checkout and the test helpers importable. None removes a variable."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(Path(__file__).parent)])} | variables
    return subprocess.Popen(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, sources))],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """The JSON on the last line that the process printed. It must succeed."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def run_python(*sources, **variables):
    return finish(start_python(*sources, **variables))
