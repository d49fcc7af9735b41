"""Process groups on loopback, whose ranks stay up from test to test and run the functions that they are sent."""

import datetime
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SECONDS = 120


class World:
    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
        self._ranks = []

    def run(self, function, *arguments):
        """Each rank's result. After a failure the ranks may be out of step, so the next run starts new ones."""
        try:
            if not self._ranks:
                self._start()
            return self._wait([rank.apply_async(_call, (function, *arguments)) for rank in self._ranks])
        except BaseException:
            self.close()
            raise

    def close(self):
        while self._ranks:
            self._ranks.pop().terminate()

    def _start(self):
        # Forking from a server imports torch once for all ranks of all worlds, but CUDA may not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "scipy.sparse", "pytest"])
        self._ranks = [context.Pool(1) for _ in range(self.size)]
        self._folder = tempfile.TemporaryDirectory()
        store = (Path(self._folder.name) / "store").as_uri()
        joining = enumerate(self._ranks)
        self._wait([pool.apply_async(_join, (self.backend, store, rank, self.size)) for rank, pool in joining])

    def _wait(self, pending):
        """Raises the first error of any rank, since the others may be waiting for that one."""
        deadline = time.monotonic() + _SECONDS
        while len(results := [result.get() for result in pending if result.ready()]) < self.size:
            assert time.monotonic() < deadline, f"only {len(results)} of {self.size} ranks finished"
            time.sleep(0.005)
        return results


def _call(function, *arguments):
    try:
        return function(*arguments)
    except pytest.fail.Exception as failure:
        # That is no Exception, and would end the rank without a word.
        raise AssertionError(failure.msg) from None


def _join(backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    # NCCL lets two ranks share a card only if it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0", NCCL_RAS_ENABLE="0")
    os.environ.update({f"NCCL_{link}_DISABLE": "1" for link in ("P2P", "SHM", "IB")})
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(not torch.cuda.is_available())  # Fills `torch.empty` with NaN.
    timeout = datetime.timedelta(seconds=_SECONDS / 2)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, timeout=timeout)
