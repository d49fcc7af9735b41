"""Finds what a function takes from around it, and runs it on nothing else.

A *fact* describes one value: the function, or something that is fetched from an earlier one. A copy of the function is
made from the facts alone, with stand-ins for the tensors, and asks for more facts when it needs them. So a trace holds
for every function with the same facts, and no change to a closure, a global or an attribute can go unnoticed.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import numbers
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from layoutc.tracing.tensors import untraceable

# The number of an earlier value, how to fetch from it, and by which key.
Source = tuple[int, str, Any]
# A source, then a kind and its details.
Fact = tuple[Any, ...]

ROOT: Source = (-1, "", None)
APPLY = vars(torch.autograd.Function)["apply"].__func__
_LIBRARIES = frozenset({"torch", "numpy", *sys.stdlib_module_names})
_PLAIN = (type(None), bool, str, torch.dtype, torch.device, enum.Enum, type(...), range)
_DEFAULTS, _KEYWORD_DEFAULTS = "<defaults>", "<keyword defaults>"
_AUTOGRAD_METHODS = ("forward", "setup_context", "backward", "vjp")
_MOST_FACTS = 4096


class _Absent:
    """Stands for an attribute that there is not."""


class Wanted(BaseException):
    """Stops a trace that needs more facts. No handler in a user's function is likely to catch it."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = tuple(sources)


def fetch(value: Any, how: str, key: Any) -> Any:
    if how == "attribute":
        try:  # Dynamo would give `getattr`'s default for a method.
            return getattr(value, key)
        except AttributeError:
            return _Absent
    if how == "item":
        return value[key]
    if how == "module":
        return sys.modules[key]
    if how == "variables":
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        found = {name: value.__globals__[name] for name in key if name in value.__globals__}
        return variables_of(value.__code__, found, cells, value.__defaults__, value.__kwdefaults__)
    return len(value) if how == "length" else bool(value)


def variables_of(
    code: types.CodeType, found: dict[str, Any], cells: Sequence[Any], defaults: Any, keyword_defaults: Any
) -> dict[str, Any]:
    """`found` are its globals."""
    found = {**found, **dict(zip(code.co_freevars, cells, strict=True))}
    if defaults:
        found[_DEFAULTS] = defaults
    if keyword_defaults:
        found[_KEYWORD_DEFAULTS] = keyword_defaults
    return found


def describe(value: Any, may_all_learn: bool) -> tuple[Any, ...]:
    """Dynamo traces this too, and so guards on all that it tells."""
    if isinstance(value, Tensor):
        is_learnt = value.requires_grad or (may_all_learn and value.is_floating_point())
        return "tensor", tuple(value.shape), value.dtype, is_learnt
    if isinstance(value, _PLAIN) or value is _Absent:
        return "value", value, type(value)
    if isinstance(value, int | float):
        return "number", value, isinstance(value, int)
    if type(value) in (list, tuple, torch.Size):
        return "sequence", type(value), len(value)
    if type(value) in (set, frozenset):
        return "value", frozenset(value), frozenset
    if type(value) is dict:
        return "dict", tuple(value)
    if isinstance(value, types.MethodType):
        return ("method",)
    if isinstance(value, functools.partial):
        return ("partial",)
    if isinstance(value, torch.nn.Module):
        return "module", type(value), bool(value._forward_hooks or value._forward_pre_hooks)
    if _is_stateless(value):
        return "value", value, None
    if isinstance(value, type):
        return "class", value
    if isinstance(value, types.FunctionType):
        return "function", value.__code__
    if isinstance(value, np.bool_ | numbers.Real):
        return describe(value.item() if isinstance(value, np.generic) else float(value), may_all_learn)
    return "object", type(value)


def _is_stateless(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return _is_library(value.__name__)
    if isinstance(value, types.BuiltinFunctionType):
        return not isinstance(getattr(value, "__self__", None), Tensor | list | dict | np.ndarray)
    if isinstance(value, type):
        return _is_library(value.__module__)
    if isinstance(value, types.FunctionType):
        # Not one that a library makes of the user's, as `and_masks` does, nor the user's under a library's name.
        code = value.__code__
        return _is_library(value.__module__) and "<locals>" not in code.co_qualname and code.co_name == value.__name__
    return isinstance(value, types.MethodDescriptorType | torch._ops.OpOverloadPacket | torch._ops.OpOverload)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class Copies:
    """The values that some facts describe. `stand_in` makes a tensor's from its number and its details."""

    def __init__(self, facts: Sequence[Fact], stand_in: Callable[..., Tensor]) -> None:
        self._facts, self._stand_in = facts, stand_in
        self._numbers = {fact[:3]: nth for nth, fact in enumerate(facts)}
        self._made: dict[int, Any] = {}

    def __getitem__(self, nth: int) -> Any:
        if nth not in self._made:
            self._made[nth] = self._copy(nth, *self._facts[nth][3:])
        return self._made[nth]

    def fetched(self, nth: int, how: str, *keys: Any) -> list[Any]:
        sources = [(nth, how, key) for key in keys]
        if missing := [source for source in sources if source not in self._numbers]:
            if len(self._facts) + len(missing) > _MOST_FACTS:
                raise untraceable(f"a function that takes over {_MOST_FACTS:,} values from around it", "Use a tensor.")
            raise Wanted(missing)
        return [self[self._numbers[source]] for source in sources]

    def _copy(self, nth: int, kind: str, *details: Any) -> Any:
        if kind in ("value", "number"):
            return details[0]
        if kind == "class getter":
            return _object(self, nth, type, itself=details[0]())
        if kind == "tensor":
            return self._stand_in(nth, *details)
        if kind == "sequence":
            return details[0](self.fetched(nth, "item", *range(details[1])))
        if kind == "dict":
            return dict(zip(details[0], self.fetched(nth, "item", *details[0]), strict=True))
        if kind == "method":
            function, owner = self.fetched(nth, "attribute", "__func__", "__self__")
            if function is APPLY:
                return self._autograd_function(self._numbers[nth, "attribute", "__self__"]).apply
            return types.MethodType(function, owner)
        if kind == "partial":
            function, arguments, keywords = self.fetched(nth, "attribute", "func", "args", "keywords")
            return functools.partial(function, *arguments, **keywords)
        if kind == "function":
            # Not before it is called: it may name itself.
            return lambda *arguments, **keywords: self._function(nth, *details)(*arguments, **keywords)
        return _object(self, nth, type, itself=details[0]) if kind == "class" else _object(self, nth, *details)

    def _autograd_function(self, nth: int) -> Any:
        methods = dict(zip(_AUTOGRAD_METHODS, self.fetched(nth, "attribute", *_AUTOGRAD_METHODS), strict=True))
        # Torch reads the defaults from its signature.
        if self._facts[forward := self._numbers[nth, "attribute", "forward"]][3] == "function":
            methods["forward"] = self._function(forward, self._facts[forward][4])
        return type("Copy", (torch.autograd.Function,), {name: staticmethod(each) for name, each in methods.items()})

    def _function(self, nth: int, code: types.CodeType) -> Callable[..., Any]:
        (found,) = self.fetched(nth, "variables", tuple(dict.fromkeys(_global_names(code))))
        cells = tuple(types.CellType(found[name]) for name in code.co_freevars)

        def imported(*arguments: Any) -> Any:
            module = builtins.__import__(*arguments)
            return module if _is_stateless(module) else self.fetched(nth, "module", module.__name__)[0]

        scope = found | {"__builtins__": vars(builtins) | {"__import__": imported}}
        function = types.FunctionType(code, scope, None, found.get(_DEFAULTS), cells)
        function.__kwdefaults__ = found.get(_KEYWORD_DEFAULTS)
        return function


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)


def _object(copies: Copies, nth: int, kind: type, has_hooks: bool = False, itself: Any = None) -> Any:
    def refuse(*_: Any) -> NoReturn:
        raise untraceable(f"this use of a captured {kind.__name__}", "Capture tensors, numbers and plain functions.")

    class Copy:
        __eq__ = __setattr__ = __float__ = __index__ = __array__ = refuse
        __hash__ = object.__hash__

        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":
                return kind
            if name.startswith("__") or (found := copies.fetched(nth, "attribute", name)[0]) is _Absent:
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
            return found

        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            if has_hooks:
                raise untraceable(f"a {kind.__name__} that has hooks")
            name = "forward" if issubclass(kind, torch.nn.Module) else "__call__"
            if not isinstance(getattr(kind, name, None), types.FunctionType):
                refuse()
            return copies.fetched(nth, "attribute", name)[0](*arguments, **keywords)

        def __getitem__(self, key: Any) -> Any:
            return copies.fetched(nth, "item", key)[0] if isinstance(key, int | str) else refuse()

        def __instancecheck__(self, instance: Any) -> bool:
            return isinstance(instance, itself)

        def __len__(self) -> int:
            return copies.fetched(nth, "length", None)[0]

        def __iter__(self) -> Iterator[Any]:
            return refuse() if hasattr(kind, "keys") else iter(copies.fetched(nth, "item", *range(len(self))))

        def __bool__(self) -> bool:
            return copies.fetched(nth, "truth", None)[0]

    return Copy()
