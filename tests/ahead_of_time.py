"""Compiles the launches of a call for a card that is not there. Needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

import layoutc as lc
from layoutc.backends import fused
from layoutc.backends.call import Call, Dropout, Scoring, Sequences
from layoutc.backends.target import Target
from layoutc.layout.capacity import natural_layout


@dataclass
class Launch:
    kernel: object
    programs: int
    arguments: dict
    capability: int

    def source(self):
        """What a real launch would compile, by Triton's own rules for specialising arguments."""
        backend = make_backend(GPUTarget("cuda", self.capability, 32))
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        bound, specialisation, options = bind(**self.arguments)
        options, signature, constants, attributes = self.kernel._pack_args(
            backend, self.arguments, bound, specialisation, options
        )
        source_type = GluonASTSource if self.kernel.is_gluon() else ASTSource
        return source_type(self.kernel, signature, constants, attributes), options

    def identity(self):
        source, options = self.source()
        return self.kernel.__name__, source.hash(), options.hash()

    def compile(self):
        source, options = self.source()
        return triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=vars(options))


def record_launches(
    q,
    k,
    v,
    layout,
    capability,
    padding=None,
    scale=0.125,
    grad_out=None,
    scoring=None,
    sequences=None,
    decodes=False,
    backend="triton",
    **target_fields,
):
    """Forward and backward on CPU tensors, launching nothing."""
    launches = []
    target = Target(
        capability, 132, launch=lambda *launch: launches.append(Launch(*launch, capability)), **target_fields
    )
    call = Call(q, k, v, padding, layout, scale, scoring, sequences, backend)
    if decodes:
        fused.decode(call, target)
        return launches
    out, lse = fused.forward(call, target)
    fused.backward(call, out, lse, torch.empty_like(out) if grad_out is None else grad_out, None, target)
    return launches


def _read_cubin(compiled, tool, *options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([tool.path, *options, cubin.name], text=True)


def registers_and_stack(compiled):
    usage = _read_cubin(compiled, triton.knobs.nvidia.cuobjdump, "-res-usage")
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def _layout(name):
    everything = lc.window(before=100, after=100) | lc.stride(128) | lc.global_(first=3)
    return {
        "window": lambda: lc.compile(lc.window(last=300), 3000, heads=4),
        "blocks": lambda: lc.compile(lc.block(128, lc.random(9, per_head=True) | lc.window(last=1)), 4096, heads=4),
        "causal": lambda: lc.compile(lc.causal(), 4096, heads=4),
        "fixed": lambda: lc.compile(lc.block(16, lc.chunks(4) | lc.columns(every=4)), 4096, heads=4),
        "strided": lambda: lc.compile(lc.load("strided"), 16384, heads=4),
        "passes": lambda: lc.compile(everything, 16000, heads=4),
    }[name]()


def _scoring(q, k, features):
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    shapes = {
        "key bias": (batch, 1, 1, keys),
        "matrix": (1, 1, queries, keys),
        "full bias": (batch, heads, queries, keys),
    }
    bias = [torch.empty(shapes[name], dtype=torch.float16) for name in features if name in shapes]
    learns = "learned" in features
    words = torch.empty(batch, heads, queries + keys, dtype=torch.int32)
    scoring = Scoring(
        30.0 if "softcap" in features else None,
        torch.empty(1, heads, 1, 1, dtype=torch.float16) if "alibi" in features else None,
        tuple(bias),
        Dropout(0.1, words[:, :, :queries, None], words[:, :, None, queries:]) if "dropout" in features else None,
        tuple(torch.empty(term.shape) if learns else None for term in bias),
    )
    return scoring if bias or {"softcap", "alibi", "dropout"} & set(features) else None


def _sequences(features, longest):
    bounds = torch.zeros(2, dtype=torch.int32)
    if "packed" in features:
        return Sequences(bounds, None, 0, longest)
    if "starts" in features:
        return Sequences(None, bounds, torch.tensor(0), longest)
    return Sequences(None, None, longest - 1, longest) if "decoding" in features else None


def _launches(
    capability,
    layout,
    dtype,
    head_dim,
    *,
    kv_heads=4,
    padded=False,
    scale=0.125,
    transposed=False,
    features=(),
    backend="triton",
):
    layout = _layout(layout)

    def tensor(heads):
        values = torch.empty(2, heads, layout.seq_len, head_dim, dtype=getattr(torch, dtype))
        return torch.empty_like(values.mT, memory_format=torch.contiguous_format).mT if transposed else values

    padding = torch.zeros(2, layout.kv_len, dtype=torch.bool) if padded else None
    decodes, sequences = "decoding" in features, _sequences(features, layout.kv_len)
    q, k = tensor(4)[:, :, : 1 if decodes else None], tensor(kv_heads)
    if sequences is not None and not decodes:
        layout = natural_layout(layout.pattern, layout.kv_len, 4)
    options = {"scoring": _scoring(q, k, features), "sequences": sequences, "decodes": decodes}
    return record_launches(q, k, k, layout, capability, padding, scale, backend=backend, **options)


def kernels_of_call(capability, *call, **keywords):
    """All that a call gives the compiler, but for the card's name."""
    sources = (launch.source() for launch in _launches(capability, *call, **keywords))
    return [(source.hash(), vars(options) | {"arch": None}) for source, options in sources]


def compile_call(*call, **keywords):
    """One report for each distinct kernel of a forward and backward call."""
    reports = []
    for launch in {launch.identity(): launch for launch in _launches(*call, **keywords)}.values():
        compiled = launch.compile()
        ptx = compiled.asm["ptx"]
        reports.append(
            {
                "kernel": launch.kernel.__name__,
                "shared": compiled.metadata.shared,
                "registers and stack": registers_and_stack(compiled),
                "uses": [name for name in ("wgmma", "mma.sync", "cp.async.bulk", "cp.async.cg") if name in ptx],
            }
        )
    return reports


def compile_hopper_call(kernels, **call):
    """One report for each of `kernels`, by name."""
    launches = _launches(90, backend="hopper", **call)
    return {
        name: _hopper_report(_combined([each for each in launches if each.kernel.__name__ == name])) for name in kernels
    }


def _combined(launches):
    """A kernel's last launch, with the pieces of its first, so that one compile covers both."""
    first, last = launches[0].arguments, launches[-1].arguments
    pieces = {name: value for name, value in first.items() if name.startswith("piece")}
    return replace(launches[-1], arguments=last | pieces | {"V": last["V"]._replace(has_pieces=first["V"].has_pieces)})


def _hopper_report(launch):
    compiled = launch.compile()
    sass = _read_cubin(compiled, triton.knobs.nvidia.nvdisasm, "--print-code", "--no-dataflow")
    return {
        "branches": [name for name in ("continues", "has_pieces") if getattr(launch.arguments["V"], name)],
        "shared": compiled.metadata.shared,
        "registers": registers_and_stack(compiled)[0] * compiled.metadata.num_warps * 32,
        "source waits": compiled.asm["ttgir"].count("warp_group_dot_wait"),
        "ptx": compiled.asm["ptx"],
        "sass": sass,
    }
