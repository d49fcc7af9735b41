"""Compiles the staged kernels for a card that is not there. Needs a process without TRITON_INTERPRET."""

import re
from unittest import mock

import numpy as np
import torch

import layoutc as lc
from ahead_of_time import Launch, registers_and_stack
from layoutc.backends.call import Arguments, Upstream
from layoutc.backends.staged import triton_ops
from layoutc.backends.staged.attention import StagedCall
from layoutc.layout.blocks import blocks_of
from layoutc.runtime.target import Target

TOKENS = 4096


def compile_stages(capability, layout, block, dtype, dim=64, with_terms=False, as_attention=False):
    """One report for each kernel of attention in three stages, forward and backward, as ops or as the backend."""
    if layout == "random":
        source = np.random.default_rng(0).random((1, TOKENS // block, TOKENS // block)) < 0.1
    else:
        source = lc.compile(lc.window(last=300), TOKENS, heads=2)
    blocks = blocks_of(source, block, token_exact=True)
    dense = torch.empty(2, blocks.shape[0], TOKENS, dim, dtype=getattr(torch, dtype))
    packed = dense.new_empty(2, blocks.slots, block, block)
    terms = [
        (dense.new_empty(1, 1, TOKENS, TOKENS), False),
        (torch.empty(2, 1, 1, TOKENS), False),
        (torch.empty(1, 1, TOKENS, TOKENS, dtype=torch.bool), True),
    ]
    launches = []
    target = Target(capability, 132, launch=lambda *launch: launches.append(Launch(*launch, capability)))
    with mock.patch.object(triton_ops, "target_of", lambda device: target):
        if as_attention:
            _attend(blocks, dense, [term for term, forbids in terms if not forbids])
        else:
            triton_ops.sampled_product(blocks, dense, dense, packed)
            triton_ops.sparse_product(blocks, packed, dense, False, dense)
            triton_ops.sparse_product(blocks, packed, dense, True, dense)
            triton_ops.softmax(blocks, packed, terms if with_terms else [], 0.125, packed)
            triton_ops.softmax_backward(blocks, packed, packed, 0.125, packed)
    return [_report(launch) for launch in launches]


def _attend(blocks, q, bias):
    kv, padding = q[:, :1], torch.zeros(2, TOKENS, dtype=torch.bool)
    terms = {f"bias_{nth}": term for nth, term in enumerate(bias)}
    call = StagedCall(Arguments(q, kv, kv, key_padding_mask=padding, scale=0.125, **terms), blocks)
    with mock.patch.object(StagedCall, "ops", triton_ops):
        weights, lse = call.weights()
        call.gradients(weights, lambda: call.pair_products(q, kv), Upstream(q, lse, lse, weights))


def _report(launch):
    compiled = launch.compile()
    ptx = compiled.asm["ptx"]
    registers, stack = registers_and_stack(compiled)
    return {
        "kernel": launch.kernel.__name__,
        "shared": compiled.metadata.shared,
        "registers": registers,
        "stack": stack,
        "uses": [name for name in ("mma", "cp.async.cg") if name in ptx],
        "loads": sorted(set(re.findall(r"ld\.global\.(\S+)", ptx))),
        "stores": sorted(set(re.findall(r"st\.global\.(\S+)", ptx))),
    }
