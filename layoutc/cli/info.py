"""`layoutc info`."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import layoutc
from layoutc.cli import output
from layoutc.cli.options import Json
from layoutc.layout.cache import cache_folder
from layoutc.schedule import policy, settings
from layoutc.text import readable_bytes


def info(as_json: Json = False) -> None:
    """Print versions, devices, which backends can run on each, and which kernels `auto` takes there."""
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
        output.print_facts((f"  {label}", text) for label, text in _device_lines(device))


def _device_lines(device: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, state in device["backends"].items():
        yield name, "can run" if state["available"] else f"cannot run: {state['reason']}"
    for nth, choice in enumerate(device["auto"]):
        yield "" if nth else "auto", f"{choice['backend']} for {choice['calls']}"
    if (check := device["trust"]) is None:
        return
    machine = f"Triton {check['triton']} with ptxas {check['ptxas']} on this card"
    if check["validated"]:
        yield "self-check", f"{machine} is validated, so nothing is compared"
        return
    yield (
        "self-check",
        f"{machine} is not validated: each kind of call is compared with the portable kernels on first use",
    )
    verdicts = [f"{kind}: {f'stays portable, as {x}' if x else 'agrees'}" for kind, x in check["verdicts"].items()]
    for nth, verdict in enumerate(verdicts or ["none yet"]):
        yield "" if nth else "verdicts", verdict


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

    from layoutc.backends.availability import BACKEND_NAMES, runs_kernels

    device = torch.device(name)
    facts: dict[str, Any] = {"device": name, "name": platform.machine(), "capability": None, "memory_bytes": None}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts |= {"name": card.name, "capability": f"sm_{card.major}{card.minor}", "memory_bytes": card.total_memory}

    def state(backend: str) -> dict[str, object]:
        try:
            # Where its kernels cannot run, "staged" is plain PyTorch, as "auto" is.
            if backend != "staged":
                runs_kernels(backend, device, torch.float16)
        except ValueError as refusal:
            reason = str(refusal).removeprefix(f"backend={backend!r} cannot run: ").partition(". backend=")[0]
            return {"available": False, "reason": reason}
        return {"available": True, "reason": None}

    backends = {backend: state(backend) for backend in BACKEND_NAMES if backend != "auto"}
    # Triton's interpreter runs on a CPU, but only when asked for by name.
    is_fused = device.type == "cuda" and bool(backends["triton"]["available"])
    has_hopper = is_fused and bool(backends["hopper"]["available"])
    auto = [{"backend": backend, "calls": calls} for backend, calls in _auto_choices(is_fused, has_hopper)]
    return facts | {"backends": backends, "auto": auto, "trust": _self_check(facts["name"]) if has_hopper else None}


def _auto_choices(is_fused: bool, has_hopper: bool) -> Iterator[tuple[str, str]]:
    """Each backend with the calls that it gets, in order of preference."""
    if has_hopper:
        yield "hopper", _hopper_calls()
    if is_fused:
        yield "triton", f"{'all else' if has_hopper else 'every call'} in float16, bfloat16 and float32"
    yield "torch", "float64" if is_fused else "every call"


def _hopper_calls() -> str:
    def smallest_head(kernel: settings.Kernel) -> int:
        sizes = filter(policy.hopper_takes_head, range(1, policy.LARGEST_HOPPER_HEAD + 1))
        return min(size for size in sizes if policy.hopper_is_quicker(kernel, size))

    return (
        f"float16 and bfloat16 calls of over {policy.LONGEST_UNSPECIALISED:,} tokens and at most "
        f"{policy.MOST_LISTED_TILES:,} tiles outside runs, at head sizes {smallest_head('forward')} to "
        f"{policy.LARGEST_HOPPER_HEAD} in steps of {policy.HOPPER_VECTOR} (dQ from {smallest_head('dq')}, or with "
        "key_padding_mask or a bias matrix), on aligned tensors. Not for decoding, or for some kinds of bias"
    )


def _self_check(card: str) -> dict[str, Any]:
    """Reads what earlier calls found, and compares nothing."""
    from layoutc.backends import self_check

    machine = self_check.machine_of(card)
    versions = {"triton": machine.triton, "ptxas": machine.ptxas}
    return versions | {"validated": machine in self_check.VALIDATED, "verdicts": self_check.verdicts(machine)}
