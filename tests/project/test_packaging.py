"""The package as users get it: built from the tracked files, and run far from the checkout."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest

from processes import ROOT
from sweeps import sweep

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")

# The environment lends its dependencies and its setuptools, so nothing is downloaded.
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

USE = """
import importlib, importlib.util, json, pathlib, sys
import torch
import layoutc as lc

package = pathlib.Path(lc.__file__).parent
presets = [path.stem for path in (package / "patterns").glob("*.yaml")]
for name in presets:
    lc.load(name)
x, pattern = torch.arange(20.0).view(1, 20, 1), lc.load("local", keys=3)
print(json.dumps({
    "presets": presets,
    "outputs": [lc.attention(0 * x, x, x, pattern, backend=name)[0, -1].item() for name in sys.argv[1:]],
    "files": [
        module.__file__ for name, module in sys.modules.items()
        if name.split(".")[0] == "layoutc" and getattr(module, "__file__", None)
    ],
}))
"""


def run(*command, cwd, **variables):
    # git's own variables, as a hook has them, would point every command back at the checkout.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tracked():
    names = run("git", "ls-files", "-z", cwd=ROOT).split("\0")
    return [name for name in names if name and os.path.lexists(ROOT / name)]


@pytest.fixture(scope="module")
def repository(tracked, tmp_path_factory):
    """The tracked files as they are now, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in tracked:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "--force", "."], ["commit", "-m", "Snapshot"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_exactly_the_tracked_package_files(wheel, tracked):
    expected = [name for name in tracked if name.startswith("layoutc/") and not (ROOT / name).is_symlink()]
    expected += [f"layoutc/{name}" for name in tracked if name.startswith(("kernels/", "patterns/"))]
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(name for name in archive.namelist() if ".dist-info/" not in name) == sorted(expected)


def test_the_wheel_claims_one_top_level_name_and_pins_nothing(wheel):
    with zipfile.ZipFile(wheel) as archive:
        metadata = {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist() if ".dist-info/" in name}
    assert metadata["top_level.txt"].split() == [b"layoutc"]
    requirements = [
        line.partition(";")[0] for line in message_from_bytes(metadata["METADATA"]).get_all("Requires-Dist")
    ]
    assert any(requirement.startswith("torch>=") for requirement in requirements)
    assert [requirement for requirement in requirements if "==" in requirement] == []


def test_the_kernels_folder_is_no_package_that_could_shadow_another():
    assert not (ROOT / "kernels" / "__init__.py").exists()


@pytest.mark.parametrize("source", sweep(["wheel", "repository"]))
def test_an_installed_copy_runs_outside_the_checkout(source, request, tmp_path):
    path, site = request.getfixturevalue(source), tmp_path / "site"
    run(
        *PIP, "install", *OFFLINE, "--target", site, path if source == "wheel" else f"git+{path.as_uri()}", cwd=tmp_path
    )
    backends = ["torch", "triton"] if importlib.util.find_spec("triton") else ["torch"]
    used = json.loads(
        run(sys.executable, "-c", USE, *backends, cwd=tmp_path, PYTHONPATH=str(site), TRITON_INTERPRET="1")
    )
    assert sorted(used["presets"]) == sorted(path.stem for path in (ROOT / "patterns").glob("*.yaml"))
    assert used["outputs"] == pytest.approx([18.0] * len(backends))
    assert [file for file in used["files"] if not file.startswith(str(site))] == []
    assert any(file.startswith(str(site / "layoutc" / "kernels")) for file in used["files"]) == ("triton" in backends)
