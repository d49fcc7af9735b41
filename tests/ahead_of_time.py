"""Compiles the launches of a call for a card that is not there. Needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import layoutc as lc
from layoutc.backends import fused
from layoutc.backends.call import Call
from layoutc.backends.target import Target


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
        return ASTSource(self.kernel, signature, constants, attributes), options

    def identity(self):
        source, options = self.source()
        return self.kernel.__name__, source.hash(), options.hash()

    def compile(self):
        source, options = self.source()
        return triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=vars(options))


def record_launches(q, k, v, layout, capability, padding=None, scale=0.125, grad_out=None, **target_fields):
    """Forward and backward on CPU tensors, launching nothing."""
    launches = []
    target = Target(
        capability, 132, launch=lambda *launch: launches.append(Launch(*launch, capability)), **target_fields
    )
    call = Call(q, k, v, padding, layout, scale)
    out, lse = fused.forward(call, target)
    fused.backward(call, out, lse, torch.empty_like(out) if grad_out is None else grad_out, None, target)
    return launches


def registers_and_stack(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def _layout(name):
    everything = lc.window(before=100, after=100) | lc.stride(128) | lc.global_(first=3)
    return {
        "window": lambda: lc.compile(lc.window(last=300), 3000, heads=4),
        "blocks": lambda: lc.compile(lc.block(128, lc.random(9, per_head=True) | lc.window(last=1)), 4096, heads=4),
        "passes": lambda: lc.compile(everything, 16000, heads=4),
    }[name]()


def compile_call(capability, layout, dtype, head_dim, *, kv_heads=4, padded=False, scale=0.125, transposed=False):
    """One report for each distinct kernel of a forward and backward call."""
    layout = _layout(layout)

    def tensor(heads):
        values = torch.empty(2, heads, layout.seq_len, head_dim, dtype=getattr(torch, dtype))
        return torch.empty_like(values.mT, memory_format=torch.contiguous_format).mT if transposed else values

    padding = torch.zeros(2, layout.kv_len, dtype=torch.bool) if padded else None
    launches = record_launches(tensor(4), tensor(kv_heads), tensor(kv_heads), layout, capability, padding, scale)
    reports = []
    for launch in {launch.identity(): launch for launch in launches}.values():
        compiled = launch.compile()
        ptx = compiled.asm["ptx"]
        reports.append(
            {
                "kernel": launch.kernel.__name__,
                "shared": compiled.metadata.shared,
                "stack": registers_and_stack(compiled)[1],
                "uses": [name for name in ("wgmma", "mma.sync", "cp.async.bulk", "cp.async.cg") if name in ptx],
            }
        )
    return reports
