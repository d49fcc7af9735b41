"""Checks a call's inputs against the nodes that read them. It runs inside the op, so a tracer never sees a layer."""

from __future__ import annotations

from torch import Tensor

from layoutc import registry
from layoutc.backends.call import Arguments
from layoutc.language import inputs, nodes
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern


def named_inputs(given: Arguments) -> dict[str, Tensor]:
    pairs = zip(_pattern_of(given).inputs, given.inputs, strict=False)
    return {name: tensor for name, tensor in pairs if tensor is not None}


def sizes_of(given: Arguments) -> inputs.Sizes:
    batch, heads, queries, _ = given.q.shape
    return inputs.Sizes(batch, heads, given.k.shape[1], queries, given.k.shape[2])


def check_inputs(given: Arguments, pattern: Pattern) -> None:
    """For the pattern of the call's layer."""
    tensors, sizes = named_inputs(given), sizes_of(given)
    for use in inputs.uses_in(pattern):
        if (tensor := tensors.get(use.node.name)) is None:
            raise inputs.missing(use.node.name)
        use.check(str(tensor.dtype).removeprefix("torch."), tensor.shape, sizes)


def check_indices(given: Arguments) -> None:
    """Reads them on the host."""
    pattern = in_layer(_pattern_of(given), given.layer)
    check_inputs(given, pattern)
    for use in inputs.uses_in(pattern):
        if isinstance(use.node, nodes.Selection) and (listed := named_inputs(given)[use.node.name]).numel():
            use.check_indices(int(listed.min()), int(listed.max()), given.k.shape[2])


def _pattern_of(given: Arguments) -> Pattern:
    pattern = registry.lookup(given.digest)
    assert isinstance(pattern, Pattern)
    return pattern
