"""Compiles the launches of a call for a card that is not there. Needs a process without TRITON_INTERPRET."""

import importlib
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
from layoutc.backends import dispatch
from layoutc.backends.call import Arguments, Call, Sequences, Upstream
from layoutc.codegen.hashing import hash_callees_first
from layoutc.layout.capacity import layout_for
from layoutc.layout.regions import tail_of
from layoutc.ops.attention import draw_dropout_words
from layoutc.ops.score_mod import checked_score_mod
from layoutc.runtime.target import Target
from score_functions import FUNCTIONS


@dataclass
class Launch:
    kernel: object
    programs: int
    arguments: dict
    capability: int

    def source(self):
        """What a real launch would compile, by Triton's own rules for specialising arguments."""
        hash_callees_first(self.kernel)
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
        compiled = triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=vars(options))
        # Every launch asks this, and a constant that is NaN fails it.
        for (name, _), (value, scope) in self.kernel.used_global_vals.items():
            assert not (scope[name] != value), name  # noqa: SIM202
        return compiled


def adding_dq(target):
    """However short the rows are."""
    return replace(target, hopper_settings=lambda *asked: replace(target.hopper_settings(*asked), fewest_steps=0))


def record_launches(q, k, v, layout, capability, sequences=None, decodes=False, wanted_bias=0, regions=None, **options):
    """Forward and backward on CPU tensors, launching nothing."""
    launches = []
    target = Target(capability, 132, launch=lambda *launch: launches.append(Launch(*launch, capability)))
    if options.pop("adds_dq", False):
        target = adding_dq(target)
    given = Arguments(q, k, v, **{"scale": 0.125, "backend": "triton"} | options)
    call = Call(given, layout, sequences, decodes, regions=regions)
    out, lse = dispatch.fused_forward(call, target)
    if not decodes:
        dispatch.fused_backward(call, Upstream(torch.empty_like(out), None, lse, out, wanted_bias), target)
    return launches


def hopper_kernels_of(call, target):
    """Which of "forward", "dq" and "dkv" a call launches from the Hopper family."""
    names, kernels = set(), {"hopper_forward": "forward", "hopper_backward_q": "dq", "hopper_backward_kv": "dkv"}
    target = replace(target, launch=lambda kernel, *_: names.add(kernel.__name__))
    out, lse = dispatch.fused_forward(call, target)
    wanted = sum(term.requires_grad << nth for nth, term in enumerate(call.given.bias))
    dispatch.fused_backward(call, Upstream(out, None, lse, out, wanted), target)
    return {kernels[name] for name in names & kernels.keys()}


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
        "long causal": lambda: lc.compile(lc.causal(), 65536, heads=4),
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
        "float32 matrix": (1, 1, queries, keys),
    }
    bias = [
        torch.empty(shapes[name], dtype=torch.float32 if "float32" in name else torch.float16)
        for name in features
        if name in shapes
    ]
    options = {f"bias_{nth}": term for nth, term in enumerate(bias)}
    options["wanted_bias"] = (1 << len(bias)) - 1 if "learned" in features else 0
    for function in (FUNCTIONS[name] for name in features if name in FUNCTIONS):
        options["score_mod"] = checked_score_mod(function.make(*function.options("cpu")["captured"]), q)
        captured = options["score_mod"].tensors
        options["wanted_bias"] |= sum(x.requires_grad << nth for nth, x in enumerate(captured, len(bias)))
    options["softcap"] = 30.0 if "softcap" in features else None
    options["alibi_slopes"] = torch.empty(1, heads, 1, 1, dtype=torch.float16) if "alibi" in features else None
    return options | ({"dropout_p": 0.1, **draw_dropout_words(q, k)} if "dropout" in features else {})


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
    value_dim=None,
    kv_heads=4,
    padded=False,
    scale=0.125,
    transposed=False,
    features=(),
    backend="triton",
):
    layout = _layout(layout)

    def tensor(heads, dim=head_dim):
        values = torch.empty(2, heads, layout.seq_len, dim, dtype=getattr(torch, dtype))
        return torch.empty_like(values.mT, memory_format=torch.contiguous_format).mT if transposed else values

    padding = torch.zeros(2, layout.kv_len, dtype=torch.bool) if padded else None
    decodes, sequences = "decoding" in features, _sequences(features, layout.kv_len)
    q, k = tensor(4)[:, :, : 1 if decodes else None], tensor(kv_heads)
    if sequences is not None and not decodes:
        layout = layout_for(layout.pattern, layout.kv_len, 4)
    options = _scoring(q, k, features) | {"key_padding_mask": padding, "scale": scale, "backend": backend}
    options["adds_dq"] = "adds dq" in features
    if "regions" in features:
        pattern = layout.pattern | lc.global_(at=[-1])
        options["regions"] = tail_of(pattern).regions(pattern, lambda each: layout_for(each, layout.kv_len, 4))
    return record_launches(
        q, k, tensor(kv_heads, value_dim or head_dim), layout, capability, sequences, decodes, **options
    )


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
    """One report for each of `kernels`, by name, and one for dV if it has a launch of its own."""
    if "inputs" in call:
        launches = importlib.import_module("input_calls").launches_of(call.pop("inputs"), "hopper", **call)
    else:
        launches = _launches(90, backend="hopper", **call)
    by_result = {}
    for launch in (each for name in kernels for each in launches if each.kernel.__name__ == name):
        is_only_dv = launch.arguments.get("dk", True) is None
        by_result.setdefault(launch.kernel.__name__ + " of dV" * is_only_dv, []).append(launch)
    assert by_result.keys() >= set(kernels)
    return {name: _hopper_report(_combined(each)) for name, each in by_result.items()}


def _combined(launches):
    """A kernel's last launch, with the splits of its first, so that one compile covers both."""
    first, last = launches[0].arguments, launches[-1].arguments
    splits = {name: value for name, value in first.items() if name.startswith("split")}
    return replace(launches[-1], arguments=last | splits | {"V": last["V"]._replace(has_splits=first["V"].has_splits)})


def _hopper_report(launch):
    compiled = launch.compile()
    sass = _read_cubin(compiled, triton.knobs.nvidia.nvdisasm, "--print-code", "--no-dataflow")
    return {
        "branches": [name for name in ("continues", "has_splits") if getattr(launch.arguments["V"], name)],
        "consumers": launch.arguments["C"].consumers.value,
        "starting registers": launch.arguments["maxnreg"],
        "shared": compiled.metadata.shared,
        "registers": registers_and_stack(compiled)[0] * compiled.metadata.num_warps * 32,
        "source waits": compiled.asm["ttgir"].count("warp_group_dot_wait"),
        "ptx": compiled.asm["ptx"],
        "sass": sass,
    }
