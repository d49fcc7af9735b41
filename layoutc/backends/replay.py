"""Repeats a launcher's work on new tensors without running the launcher, which takes most of a call's host time.

All that a launcher decides follows from the call's *signature*: its layout, its numbers, and each tensor's shape,
strides, dtype and alignment. When a signature comes a second time, the run is recorded as a list of steps on numbered
tensors. For that, a launcher must make every tensor through `Target.make` and launch through `Target.launch`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton.tools.tensor_descriptor import TensorDescriptor

from layoutc.backends.call import Call, is_exact_float32
from layoutc.backends.launching import on_device
from layoutc.backends.target import Target, target_of
from layoutc.backends.uploads import is_table, keep_if_captured

Results = TypeVar("Results", bound=tuple[Tensor, ...])
# Rebuilds a value around the tensors of one run.
_Builder = Callable[[list[Any]], Any]

_ALIGNMENT = 16
_MOST_SIGNATURES = 64


def run(launcher: Callable[..., Results], call: Call, *tensors: Tensor | None, target: Target | None) -> Results:
    """`launcher(call, *tensors, target)`. A target that the caller brings sees every launch, so nothing is replayed."""
    device = call.q.device
    with on_device(device):
        if target is not None:
            return launcher(call, *tensors, target)
        inputs, numbers = _parts(call)
        inputs += tensors
        forms = [x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % _ALIGNMENT) for x in inputs]
        signature = (launcher, device, *numbers, *forms)
        known = call.layout.derived("replays", _Replays).by_signature
        if (replay := known.get(signature)) is not None:
            keep_if_captured(replay, device)
            return cast(Results, replay(inputs))
        given = [id(tensor) for tensor in inputs if tensor is not None]
        # A tensor that is given twice would have two numbers.
        if signature in known and len(set(given)) == len(given):
            recorder = _Recorder(inputs, target_of(device))
            results = launcher(call, *tensors, recorder.target)
            known[signature] = recorder.finish(results)
            return results
        if len(known) >= _MOST_SIGNATURES:
            known.clear()
        known[signature] = None
        return launcher(call, *tensors, target_of(device))


def _parts(call: Call) -> tuple[list[Tensor | None], list[Hashable]]:
    """Every tensor of a call, and all else that tells it from another on the same layout."""
    tensors = [call.q, call.k, call.v, call.key_padding_mask]
    numbers: list[Hashable] = [call.backend, call.scale, is_exact_float32(call.q)]
    if (scoring := call.scoring) is not None:
        dropout = scoring.dropout
        tensors += (scoring.alibi_slopes, *scoring.bias, *scoring.bias_gradients)
        tensors += () if dropout is None else (dropout.query_words, dropout.key_words)
        numbers += ("scoring", scoring.softcap, len(scoring.bias), dropout and dropout.probability)
    if (sequences := call.sequences) is not None:
        offset = sequences.q_offset
        tensors += (sequences.cu_seqlens, sequences.starts, offset if isinstance(offset, Tensor) else None)
        numbers += ("sequences", sequences.longest, None if isinstance(offset, Tensor) else offset)
    return tensors, numbers


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    arguments: _Builder
    makes_tensor: bool
    # The tensors that no later step needs.
    frees: Sequence[int] = ()


@dataclass(frozen=True)
class _Replay:
    steps: list[_Step]
    results: _Builder

    def __call__(self, tensors: list[Any]) -> Any:
        for step in self.steps:
            made = step.function(*step.arguments(tensors))
            if step.makes_tensor:
                tensors.append(made)
            for number in step.frees:
                tensors[number] = None
        return self.results(tensors)


class _Replays:
    """One layout's. None marks a signature that has come once."""

    nbytes = 0

    def __init__(self) -> None:
        self.by_signature: dict[Hashable, _Replay | None] = {}


class _Recorder:
    def __init__(self, inputs: list[Tensor | None], target: Target) -> None:
        self.target = replace(target, launch=self._launch, make=self._make)
        self._real = target
        # Weak, so that recording holds no more memory than an ordinary run.
        self._numbers = WeakIdKeyDictionary()
        for number, tensor in enumerate(inputs):
            if tensor is not None:
                self._numbers[tensor] = number
        self._count = len(inputs)
        self._steps: list[_Step] = []
        self._last_steps: dict[int, int] = {}

    def finish(self, results: tuple[Tensor, ...]) -> _Replay:
        build_results = self._tuple_builder(results)
        frees: list[list[int]] = [[] for _ in range(len(self._steps) + 1)]
        for number, step in self._last_steps.items():
            frees[step].append(number)
        return _Replay(
            [replace(step, frees=freed) for step, freed in zip(self._steps, frees, strict=False)], build_results
        )

    def _make(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        made = function(*arguments)
        # Whether a conversion returns its own argument follows from the signature too.
        if not any(made is argument for argument in arguments):
            self._steps.append(_Step(function, self._tuple_builder(arguments), makes_tensor=True))
            self._numbers[made] = self._count
            self._count += 1
        return made

    def _launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> None:
        compiled = self._real.launch(kernel, programs, arguments)
        launch = self._real.launch

        def interpret(*values: Any) -> None:
            launch(kernel, programs, dict(zip(kernel.arg_names, values, strict=True)))

        start = interpret if compiled is None else compiled[(programs, 1, 1)]
        in_order = tuple(arguments[name] for name in kernel.arg_names)
        self._steps.append(_Step(start, self._tuple_builder(in_order), makes_tensor=False))

    def _builder(self, value: Any) -> _Builder | None:
        """None for a value that is the same in every run."""
        if isinstance(value, Tensor) and not is_table(value):
            assert value in self._numbers, "a launcher made a tensor without `Target.make`"
            self._last_steps[self._numbers[value]] = len(self._steps)
            return operator.itemgetter(self._numbers[value])
        if isinstance(value, TensorDescriptor):
            return functools.partial(_descriptor, vars(value) | {"base": None}, self._builder(value.base))
        if isinstance(value, tuple) and any(self._builder(item) for item in value):
            return self._tuple_builder(value)
        return None

    def _tuple_builder(self, items: tuple[Any, ...]) -> _Builder:
        builders = [(place, builder) for place, item in enumerate(items) if (builder := self._builder(item))]
        template = list(items)
        for place, _ in builders:
            template[place] = None
        return functools.partial(_tuple, type(items), template, builders)


def _tuple(kind: type[Any], template: list[Any], builders: list[tuple[int, _Builder]], tensors: list[Any]) -> Any:
    items = template.copy()
    for place, build in builders:
        items[place] = build(tensors)
    return tuple.__new__(kind, items)


def _descriptor(fields: dict[str, Any], build_base: Any, tensors: list[Any]) -> TensorDescriptor:
    """Skips the constructor's checks, which the recorded one has passed."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(fields, base=build_base(tensors))
    return descriptor
