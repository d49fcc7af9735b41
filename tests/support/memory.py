"""Measures the memory that PyTorch allocates."""

import gc
import json
import tempfile
from pathlib import Path

import torch


def peak_tensor_bytes(call, device):
    """The most that `call()` holds at once of its own. Autograd's thread may still be freeing an earlier call's."""
    gc.collect()
    held, peak = {}, 0
    for address, size in (_changes_on_the_gpu if device == "cuda" else _changes_on_the_cpu)(call):
        held[address] = size
        peak = max(peak, sum(held.values())) if size else peak
    return peak


def _changes_on_the_gpu(call):
    """Each block's address and its new size, which is 0 once it is freed."""
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        call()
        events = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    finally:
        torch.cuda.memory._record_memory_history(None)
    kept = (event for event in events if event["action"] in ("alloc", "free_requested"))
    return [(event["addr"], event["size"] if event["action"] == "alloc" else 0) for event in kept]


def _changes_on_the_cpu(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(trace))
        events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    events.sort(key=lambda event: event["ts"])
    return [(event["args"]["Addr"], max(event["args"]["Bytes"], 0)) for event in events]
