"""`layoutc info`."""

from __future__ import annotations

import platform
from importlib import metadata
from typing import Any

import layoutc
from layoutc.cli import output
from layoutc.cli.options import Json
from layoutc.layout.cache import cache_folder
from layoutc.text import readable_bytes


def info(as_json: Json = False) -> None:
    """Print versions, devices, and which backends can run on each."""
    versions: dict[str, str | None] = {"layoutc": layoutc.__version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("torch", "triton", "numpy", "scipy")}
    try:
        with output.working("Asking PyTorch"):
            import torch

            versions |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
            devices = [_device_facts(name) for name in _device_names()]
    except (ImportError, OSError) as error:
        output.warn(f"no backend can run, because PyTorch cannot be imported: {error}")
        devices = []
    if as_json:
        system = {"platform": platform.platform(), "cache_folder": str(cache_folder())}
        output.print_json({"versions": versions, **system, "devices": devices})
        return
    listed = [(name, version or "none") for name, version in versions.items()]
    output.print_facts([*listed, ("platform", platform.platform()), ("cache", cache_folder())])
    for device in devices:
        details = device["name"]
        if device["capability"]:
            details += f", {device['capability']}, {readable_bytes(device['memory_bytes'])}"
        output.say(f"\n{device['device']}: {details}", "bold")
        output.print_facts(
            (f"  {name}", "can run" if state["available"] else f"cannot run: {state['reason']}")
            for name, state in device["backends"].items()
        )


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _device_names() -> list[str]:
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def _device_facts(name: str) -> dict[str, Any]:
    import torch

    from layoutc.backends.choice import BACKEND_NAMES, choose_backend

    device = torch.device(name)
    facts: dict[str, Any] = {"device": name, "name": platform.machine(), "capability": None, "memory_bytes": None}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts |= {"name": card.name, "capability": f"sm_{card.major}{card.minor}", "memory_bytes": card.total_memory}

    def state(backend: str) -> dict[str, object]:
        try:
            choose_backend(backend, device, torch.float16)
        except ValueError as refusal:
            reason = str(refusal).removeprefix(f"backend={backend!r} cannot run: ").partition(". backend=")[0]
            return {"available": False, "reason": reason}
        return {"available": True, "reason": None}

    return facts | {"backends": {backend: state(backend) for backend in BACKEND_NAMES if backend != "auto"}}
