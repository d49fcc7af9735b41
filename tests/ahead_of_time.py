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
    target = Target(capability, 132, launch=lambda *launch: launches.append(Launch(*launch, capability)), **target_fields)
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
