"""Tensors that hold steps of a program in place of numbers. Most are single ones, and some are short vectors."""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression import program
from layoutc.expression.operations import COMPARISONS
from layoutc.expression.program import Builder
from layoutc.tracing.definitions import definition_of
from layoutc.tracing.elementwise import Arithmetic
from layoutc.tracing.recipes import Recipe, has_own_derivative, hollow
from layoutc.tracing.views import ScoreBuilder, View

_MOST_ELEMENTS = 4096
# A larger result waits, since its steps are wasted if it is then indexed.
_MOST_COMPUTED_AT_ONCE = 256
# These only move elements, so they can move the numbers of steps.
_MOVES = {
    *(
        "alias",
        "clone",
        "detach",
        "view",
        "_unsafe_view",
        "expand",
        "squeeze",
        "unsqueeze",
        "permute",
        "t",
        "transpose",
    ),
    *("select", "slice", "unbind", "split", "split_with_sizes", "stack", "cat", "flip", "repeat", "roll", "lift_fresh"),
    *("select_scatter", "slice_scatter"),
}
_FILLS = {"ones_like", "zeros_like", "full_like", "new_ones", "new_zeros", "new_full"}
_USE_ELEMENTWISE = "Use elementwise operations, and index captured tensors."
_NOT_IN_PLACE = "Write x = x | y for x |= y."
_REDUCTIONS = {"any": "max", "all": "min", "sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
_LIBRARIES = tuple(str(Path(each).parent) for each in (torch.__file__, __file__, program.__file__))


def is_users(frame: traceback.FrameSummary) -> bool:
    return not frame.filename.startswith(_LIBRARIES)


def untraceable(operation: str, fix: str | None = None) -> SpecError:
    """Names the line of the user's function that is running."""
    frame = next(filter(is_users, reversed(traceback.extract_stack())))
    return SpecError(f"cannot trace {operation}", field=frame.name, fix=fix, file=frame.filename, line=frame.lineno)


class Traced(Tensor):
    """`steps` is int64 in its own shape. For part of a captured tensor it waits, as more indices may follow."""

    builder: Builder
    _steps: Tensor | None
    # The captured tensor, and the indices of its leading axes.
    _part: tuple[Tensor | View, list[Traced]] | None
    _recipe: Recipe | None

    @staticmethod
    def __new__(cls: Any, builder: Builder, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        made.builder, made._steps, made._part, made._recipe = builder, None, None, None
        return made

    @classmethod
    def of(cls, builder: Builder, steps: Any, dtype: torch.dtype) -> Traced:
        steps = torch.as_tensor(np.asarray(steps, np.int64), device="cpu")
        made = cls(builder, steps.shape, dtype)
        made._steps = steps
        return made

    @classmethod
    def part(
        cls, builder: Builder, table: Tensor | View, indices: list[Traced], dtype: torch.dtype, is_learnt: bool = False
    ) -> Tensor:
        made = cls(
            builder, (*np.broadcast_shapes(*(each.shape for each in indices)), *table.shape[len(indices) :]), dtype
        )
        # An index may yet be changed in place.
        made._part = table, [cls.of(builder, each.steps, each.dtype) for each in indices]
        if not (is_learnt and isinstance(builder, ScoreBuilder)):
            return made
        builder.leaves.append(made.requires_grad_())
        return made.clone()  # A leaf may not be changed in place.

    @property
    def steps(self) -> Tensor:
        if self._steps is None and (recipe := self._recipe) is not None:
            _check_size(self)
            if recipe.is_stale:
                raise untraceable("a change in place to the operand of a long vector", _NOT_IN_PLACE)
            with torch.no_grad():
                self._steps = _Operation(self.builder, recipe.operation, recipe.args, recipe.kwargs).result().steps
        if self._steps is None:
            assert self._part is not None
            _check_size(self)
            table, indices = self._part
            rest, builder = table.shape[len(indices) :], self.builder
            others = (
                np.vectorize(builder.constant, otypes=[np.int64])(each.astype(object)) for each in np.indices(rest)
            )
            leading = (each.steps.numpy().reshape((*each.shape, *[1] * len(rest))) for each in indices)
            read: Callable[..., int]
            if isinstance(table, View):
                read = functools.partial(table.read, builder)
            else:
                read = functools.partial(builder.add, "table", value=_table_in(builder, table))
            self._steps = torch.as_tensor(_mapped(read, [*leading, *others]), device="cpu")
        return self._steps

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Indexing would otherwise ask a single index for its value.
        if function is Tensor.__getitem__:
            return _indexed(*args)
        if function is torch.nn.functional.embedding and _is_plain_embedding(**kwargs):
            return _indexed(args[1], args[0])
        if (name := getattr(function, "__name__", "")) in ("tolist", "numpy", "__array__", "__setitem__", "data_ptr"):
            raise untraceable(f"`{name}`")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        builder = next(each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Traced)).builder
        name = operation.overloadpacket.__name__
        if name == "_local_scalar_dense":
            fix = "Write &, | and ~ for and, or and not, and torch.where, torch.minimum or clamp for if and min."
            raise untraceable("the use of a position as a Python number or condition", fix)
        is_in_place = operation._schema.is_mutable
        if is_in_place and (not isinstance(args[0], Traced) or "out" in kwargs or _may_have_views(args[0])):
            raise untraceable(f"`{name}`, which changes a tensor in place", _NOT_IN_PLACE)
        try:
            found = _Operation(builder, operation, args, kwargs).result_with_recipe()
        except TypeError as error:
            # An operator would take this for NotImplemented, after which == gives False.
            raise untraceable(f"`{name}` with these arguments") from error
        if is_in_place:
            args[0]._steps, args[0]._part, args[0]._recipe = found.steps, None, None
        return args[0] if is_in_place else found


def _may_have_views(tensor: Tensor) -> bool:
    """They would miss a change. Torch's own derivatives change only their temporaries."""
    node = torch._C._current_autograd_node()
    return bool(tensor.ndim) and (node is None or isinstance(node, BackwardCFunction) or tensor._is_view())


class _Operation:
    def __init__(self, builder: Builder, operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._builder, self._operation, self._args, self._kwargs = builder, operation, args, kwargs
        name = operation.overloadpacket.__name__
        self._name = name if name.endswith("__") else name.removesuffix("_")

    def result_with_recipe(self) -> Any:
        if (same := self._still_unread()) is not None:
            return same
        if (recipe := Recipe.of(self._operation, self._args, self._kwargs)) is None:
            return self.result()
        if math.prod(recipe.shape) <= _MOST_COMPUTED_AT_ONCE:
            found = self.result()
            found = Traced.of(self._builder, steps_of(self._builder, found), found.dtype)
        else:
            found = Traced(self._builder, recipe.shape, self._args[0].dtype if recipe.is_reshape else self._dtype())
        found._recipe = recipe
        return found

    def _dtype(self) -> torch.dtype:
        """Of an elementwise result. Tracing one element also refuses, at its own line, what cannot be traced."""

        def single(each: Any) -> Any:
            if not isinstance(each, Tensor):
                return each
            return Traced.of(self._builder, np.full([1] * each.ndim, self._builder.constant(1)), each.dtype)

        return _Operation(self._builder, self._operation, list(map(single, self._args)), self._kwargs).result().dtype

    def result(self) -> Any:
        builder, name, args = self._builder, self._name, self._args
        if name in _FILLS:
            return self._example()
        if name == "_to_copy":
            convert = Arithmetic(builder, dtype := self._kwargs.get("dtype") or args[0].dtype).converted
            return Traced.of(builder, _mapped(lambda step: convert(step, args[0].dtype), [args[0].steps]), dtype)
        if name in _MOVES:
            return self._moved()
        if name in _REDUCTIONS or (name in ("min", "max") and len(args) == 1):
            return self._reduced(_REDUCTIONS.get(name, name))
        if name in ("searchsorted", "bucketize"):
            return self._searched(*(args[:2] if name == "searchsorted" else args[1::-1]))
        if name == "isin":
            found = (_as_tensor(args[0]).unsqueeze(-1) == _as_tensor(args[1]).view(-1)).any(-1)
            return ~found if self._kwargs.get("invert") else found
        if name == "take" or (name == "index_select" and args[1] == 0):
            return _indexed(args[0].flatten(), args[1]) if name == "take" else _indexed(args[0], args[2].reshape(-1))
        if name == "erf" and isinstance(builder, ScoreBuilder):
            erf = functools.partial(Arithmetic(builder, dtype := self._example().dtype).step, name)
            return Traced.of(builder, _mapped(erf, [args[0].steps]), dtype)
        if not Arithmetic(builder, torch.int64).rule(name, self._kwargs) or self._operation._overloadname == "dim":
            return self._by_definition()
        dtype = self._example().dtype
        arithmetic = Arithmetic(builder, torch.result_type(*map(_stand_in, args)) if name in COMPARISONS else dtype)
        return Traced.of(
            builder, _mapped(arithmetic.rule(name, self._kwargs), [steps_of(builder, each) for each in args]), dtype
        )

    def _still_unread(self) -> Tensor | None:
        """Part of a score function's tensor, which may be far too large to read whole, and is yet to be indexed."""
        name, (source, *others) = self._name, self._args
        if not isinstance(source, Traced) or source._part is None or not isinstance(view := source._part[0], View):
            return None
        indices, dtype = source._part[1], self._kwargs.get("dtype") or source.dtype
        keeps_values = dtype.is_floating_point or (dtype == torch.int64 and not source.is_floating_point())
        if name in ("t", "transpose", "permute") and not indices:
            order = list(others[0] if name == "permute" else range(view.ndim))
            if name != "permute" and order:
                first, second = others or (0, -1)
                order[first], order[second] = order[second], order[first]
            view = view.permute(order)
        elif name not in ("alias", "clone", "detach", "_to_copy") or not (keeps_values or dtype == source.dtype):
            return None
        return Traced.part(self._builder, view, indices, dtype)

    def _by_definition(self) -> Any:
        """A score function may use whatever torch, or the author of a custom op, defines by simpler operations."""
        builder, operation = self._builder, self._operation
        if not isinstance(builder, ScoreBuilder):
            raise untraceable(f"`{self._name}`", _USE_ELEMENTWISE)
        if operation in builder.opened or (definition := definition_of(operation)) is None:
            raise untraceable(f"`{[*builder.opened, operation][0].overloadpacket.__name__}`", _USE_ELEMENTWISE)
        builder.opened.append(operation)
        try:
            found = definition(*self._args, **self._kwargs)
        finally:
            builder.opened.pop()
        # Autograd did not see the inner operations, so their recipes would lose gradients.
        return tree_map_only(
            Traced, lambda each: Traced.of(builder, each.steps, each.dtype) if each._recipe else each, found
        )

    def _example(self) -> Any:
        """Torch itself checks the arguments, and tells the dtype."""
        keywords = {name: value for name, value in self._kwargs.items() if name != "device"}
        return self._operation(*tree_map(_stand_in, self._args), **tree_map(_stand_in, keywords))

    def _moved(self) -> Any:
        dtype = tree_flatten(self._example())[0][0].dtype

        def as_steps(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return torch.as_tensor(
                steps_of(self._builder, value if value.dtype == dtype else torch.ops.aten._to_copy(value, dtype=dtype)),
                device="cpu",
            )

        moved = self._operation(*tree_map(as_steps, self._args), **self._kwargs)
        return tree_map(lambda steps: Traced.of(self._builder, steps, dtype), moved)

    def _reduced(self, operation: str) -> Traced:
        example, steps = self._example(), self._args[0].steps.numpy()
        axes = (
            self._args[1]
            if len(self._args) > 1 and self._args[1] not in (None, []) and steps.ndim
            else range(steps.ndim)
        )
        axes = [axes] if isinstance(axes, int) else list(axes)
        rows = np.moveaxis(steps, axes, range(-len(axes), 0)).reshape(example.numel(), -1)
        if not rows.size:
            return Traced.of(self._builder, steps_of(self._builder, example), example.dtype)
        arithmetic = Arithmetic(self._builder, example.dtype)
        join = functools.partial(arithmetic.step, operation)
        found = [functools.reduce(join, map(arithmetic.converted, row)) for row in rows.tolist()]
        return Traced.of(self._builder, np.reshape(found, example.shape), example.dtype)

    def _searched(self, edges: Any, wanted: Any) -> Tensor:
        has_values = not isinstance(self._builder, ScoreBuilder)
        if (has_values and isinstance(edges, Traced)) or edges.ndim != 1 or self._kwargs.get("sorter") is not None:
            raise untraceable(f"`{self._name}` in anything but one captured, sorted vector")
        side = "right" if self._kwargs.get("right") or self._kwargs.get("side") == "right" else "left"
        if not has_values:
            return (torch.ge if side == "right" else torch.gt)(_as_tensor(wanted).unsqueeze(-1), edges).sum(-1)
        search = functools.partial(self._builder.add, f"search_{side}", value=_table_in(self._builder, edges))
        return Traced.of(self._builder, _mapped(search, [wanted.steps]), torch.int64)


def steps_of(builder: Builder, value: Any) -> np.ndarray | None:
    """A captured tensor or a number gives constants."""
    if value is None or isinstance(value, Traced):
        return None if value is None else value.steps.numpy()
    if isinstance(value, Tensor):
        _check_size(value)
        if value.requires_grad and isinstance(builder, ScoreBuilder):
            raise untraceable("a learnt tensor that the function did not take from its own variables")
    numbers = np.array(value.tolist() if isinstance(value, Tensor) else value, object)
    return np.asarray(np.vectorize(builder.constant, otypes=[np.int64])(numbers))


def _mapped(rule: Any, operands: Sequence[Any]) -> np.ndarray:
    arrays = np.broadcast_arrays(*(np.asarray(each) for each in operands))
    found = (
        [rule(*each) for each in zip(*(array.ravel().tolist() for array in arrays), strict=True)] if arrays else rule()
    )
    return np.array(found, np.int64).reshape(arrays[0].shape if arrays else ())


def _as_tensor(value: Any) -> Tensor:
    return value.contiguous() if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        _check_size(value)
    return torch.ones(value.shape, dtype=value.dtype, device="cpu") if isinstance(value, Tensor) else value


def _check_size(tensor: Tensor) -> None:
    if tensor.numel() > _MOST_ELEMENTS:
        problem = f"an operation on {tensor.numel():,} elements for each pair, over the limit of {_MOST_ELEMENTS:,}"
        raise untraceable(problem, "Index a captured tensor down to single elements first.")


def _table_in(builder: Builder, tensor: Tensor) -> int:
    if isinstance(builder, ScoreBuilder):
        raise untraceable("indexing by a position into a tensor that the function makes", "Make it outside.")
    if tensor.is_meta or tensor.is_complex() or tensor.layout != torch.strided:
        raise untraceable("a captured tensor that is not dense and real, or holds no values")
    limits.check_table_bytes(tensor.numel() * (1 if tensor.dtype == torch.bool else 8), "a captured tensor")
    is_narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
    return builder.table((tensor.float() if is_narrow else tensor).numpy(force=True))


def _is_plain_embedding(padding_idx: Any, max_norm: Any, scale_grad_by_freq: bool, sparse: bool, **_: Any) -> bool:
    return padding_idx is None and max_norm is None and not (scale_grad_by_freq or sparse)


def _indexed(source: Tensor, index: Any) -> Tensor:
    entries = list(index) if isinstance(index, tuple) else [index]
    traced = [each for each in entries if isinstance(each, Traced)]
    is_read = isinstance(source, Traced) and (source._part is None or any(each.ndim for each in source._part[1]))
    is_read = is_read or (isinstance(source, Traced) and has_own_derivative(source))
    if isinstance(source, Traced) and not traced:
        if not (is_read or _has_tensors(entries)):
            return _part_of(source.builder, source, entries)
        if not source.requires_grad:
            return Traced.of(source.builder, source.steps[index], source.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return source[index]  # So that autograd sees it.
    if _has_tensors(entries) or any(each.dtype == torch.bool or each.is_floating_point() for each in traced):
        raise untraceable("an index that is a list, a captured vector, or not of integers")
    if any(each.ndim for each in traced) and not all(isinstance(each, Traced) for each in entries[: len(traced)]):
        raise untraceable("a vector of indices after a slice")
    return _computed_part(source, entries) if is_read else _part_of(traced[0].builder, source, entries)


def _computed_part(source: Any, entries: list[Any]) -> Tensor:
    if source._recipe is None or source._recipe.is_stale or has_own_derivative(source):
        raise untraceable("indexing by a position into a tensor that is computed", "Index first, and then compute.")
    entries = _for_each_axis(entries, source.ndim)
    # Torch checks the plain entries, and tells the shape of what is left.
    plain = tuple(0 if isinstance(each, Traced) else each for each in entries)
    left = hollow(source.shape)[plain].shape
    shape = (*np.broadcast_shapes(*(each.shape for each in entries if isinstance(each, Traced))), *left)
    with torch.set_grad_enabled(torch.is_grad_enabled() and source.requires_grad):
        found = source._recipe.at(entries, _operand_part).to(source.dtype)
        return found if found.shape == shape else found.expand(shape)


def _operand_part(operand: Tensor, entries: list[Any]) -> Tensor:
    """By its recipe even if no entry is traced, so that what is left can be indexed again."""
    has_recipe = isinstance(operand, Traced) and operand._recipe is not None and not has_own_derivative(operand)
    return _computed_part(operand, entries) if has_recipe else operand[tuple(entries)]


def _for_each_axis(entries: list[Any], axes: int) -> list[Any]:
    at = next((nth for nth, each in enumerate(entries) if each is ...), len(entries))
    left = axes - sum(each is not None and each is not ... for each in entries)
    return [*entries[:at], *[slice(None)] * left, *entries[at + 1 :]]


def _has_tensors(entries: list[Any]) -> bool:
    return any(
        isinstance(each, list) or (isinstance(each, Tensor) and not isinstance(each, Traced) and each.ndim)
        for each in entries
    )


def _part_of(builder: Builder, source: Tensor, entries: list[Any]) -> Tensor:
    """Applies the plain entries at once, and moves the axes of the traced ones to the front."""
    table, indices = source._part if isinstance(source, Traced) and source._part else (source, [])
    entries = _for_each_axis([*indices, *entries], table.ndim)
    axes = [each for each in entries if each is None or isinstance(each, slice | Traced)]
    traced = {nth: each for nth, each in enumerate(axes) if isinstance(each, Traced)}
    table = table[tuple(slice(None) if isinstance(each, Traced) else each for each in entries)]
    table = table.permute([*traced, *(nth for nth in range(table.ndim) if nth not in traced)])
    is_learnt = isinstance(table, View) and source.requires_grad and torch.is_grad_enabled()
    return Traced.part(builder, table, list(traced.values()), source.dtype, is_learnt)


def trace(function: Callable[..., Any], builder: Builder, variables: Sequence[int]) -> Any:
    """What it returns for these steps as int64 arguments."""
    # In inference mode, torch would hand over composite operations whole.
    with torch.inference_mode(False), torch.no_grad():
        return function(*(Traced.of(builder, step, torch.int64) for step in variables))
