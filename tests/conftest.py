import gc
import importlib.util
import os
import shutil
import tempfile

import pytest
import torch

from layoutc.layout import cache

HAS_GPU = torch.cuda.is_available()
HOPPER_REFUSAL = "backend='hopper' does not take"

# Triton reads this once, when it is first imported, and a process cannot switch afterwards.
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        importlib.import_module("quick_interpreter").install()
        importlib.import_module("chained_products").install()
        importlib.import_module("gluon_interpreter").install()

pytest.register_assert_rewrite("reference", "staged_reference", "targets", "plans", "processes")

from targets import TARGETS  # noqa: E402


def pytest_configure(config):
    folder = tempfile.mkdtemp(prefix="layoutc-tests-")
    os.environ["LAYOUTC_CACHE_DIR"] = folder
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


def pytest_collection_finish():
    # The imports leave millions of objects, and walking them would take each full collection most of a second.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """The Hopper target runs whichever of the common tests its kernels serve. Its own tests must not be refused."""
    try:
        return (yield)
    except Exception as error:
        # `opcheck` wraps what it catches.
        refusal = error.__cause__ or error
        may_skip = getattr(item.funcargs.get("target"), "backend", None) == "hopper" and item.path.stem != "test_hopper"
        if may_skip and isinstance(refusal, NotImplementedError) and str(refusal).startswith(HOPPER_REFUSAL):
            pytest.skip(str(refusal))
        raise


@pytest.fixture(params=TARGETS)
def target(request):
    """Each backend on each device that it can run on here."""
    if request.param.backend == "hopper" and request.path.stem.startswith("test_staged"):
        pytest.skip("the staged operations have no Hopper kernels")
    yield request.param
    if request.param.device == "cuda":
        torch.cuda.empty_cache()


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """Empty caches, in memory and on disk."""
    monkeypatch.setenv("LAYOUTC_CACHE_DIR", str(tmp_path / "cache"))
    cache.clear_memory()
    yield tmp_path / "cache"
    cache.clear_memory()


@pytest.fixture
def poisoned_memory():
    """Fills what `torch.empty` returns with NaN, which shows any element that is read unwritten or never written."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
