"""The supported Triton releases, and where each is installed."""

import os
import sys
from pathlib import Path

import pytest
import triton

from sweeps import sweep

# The Makefile installs those that are not the environment's own.
RELEASES = ("3.6.0", "3.7.1", "3.8.0", "3.9.0")
EACH_RELEASE = pytest.mark.parametrize("release", sweep(list(dict.fromkeys([triton.__version__, *RELEASES])), quick=1))


def folder_of(release):
    """None for the environment's own. `make test-all` names the folder of the others, and none may be missing."""
    if release == triton.__version__:
        return None
    named = os.environ.get("OTHER_TRITONS")
    folder = Path(named or Path(sys.prefix, "tritons"), release).absolute()
    if not (folder / "triton").is_dir():
        (pytest.fail if named else pytest.skip)(f"Triton {release} is not in {folder}. `make test-all` installs it.")
    return folder
