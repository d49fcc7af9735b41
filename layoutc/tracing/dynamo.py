"""Lets `torch.compile` follow `closures`, which then guards on every fact. Importing this imports Dynamo."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch.fx.experimental.symbolic_shapes import guard_scalar

from layoutc.tracing import closures


@torch.compiler.assume_constant_result
def once(function: Callable[..., Any], argument: Any) -> Any:
    """Runs while the graph is traced, and is not itself traced."""
    return function(argument)


def describe(value: Any, may_all_learn: bool) -> tuple[Any, ...]:
    """With no symbolic numbers: a trace holds for one value of each."""
    getter: Any = None
    comptime(_find_autograd_function)
    if getter is not None:
        return "getter", getter
    kind, *details = closures.describe(value, may_all_learn)
    if kind == "tensor":
        details[0] = tuple([guard_scalar(size) for size in details[0]])
    elif kind == "number":
        details[0] = guard_scalar(details[0])
    return kind, *details


def fetch(value: Any, how: str, key: Any) -> Any:
    if how != "variables":
        return closures.fetch(value, how, key)
    read_globals: Any = None
    made_here: Any = None
    comptime(_open_function)
    if made_here is None:
        made_here = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__
    return closures.variables_of(value.__code__, read_globals(), *made_here)


@contextlib.contextmanager
def _inside_dynamo(context: Any) -> Iterator[Any]:
    """Gives its translator, whose `symbolic_locals` are those of the function that called `comptime`."""
    try:
        yield context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    except (AttributeError, KeyError, TypeError) as error:
        problem = f"layoutc cannot read a score_mod under torch.compile in torch {torch.__version__}"
        raise NotImplementedError(f"{problem}. Make the call outside the compiled function.") from error


def _find_autograd_function(context: Any) -> None:
    """Sets `getter` for such a class or its `apply`, which Dynamo does not take for constants."""
    with _inside_dynamo(context) as translator:
        value = translator.symbolic_locals["value"].realize()
        owner = value.obj if isinstance(value, variables.GetAttrVariable) else value
        if isinstance(owner, variables.AutogradFunctionVariable):
            found = owner.fn_cls if owner is value else getattr(owner.fn_cls, value.name)
            translator.symbolic_locals["getter"] = variables.UserFunctionVariable(lambda: found)


def _open_function(context: Any) -> None:
    """Sets two locals of `fetch`. Dynamo gives traced code no way to the variables of a function that it has made."""
    with _inside_dynamo(context) as translator:
        known, none = translator.symbolic_locals, variables.ConstantVariable.create(None)
        scope = (function := known["value"].realize()).get_globals()
        names = [name for name in known["key"].as_python_constant() if name in scope]
        known["read_globals"] = variables.UserFunctionVariable(_reader(names, scope))
        if isinstance(function, variables.NestedUserFunctionVariable):
            cells = [translator.output.side_effects.load_cell(each) for each in getattr(function.closure, "items", ())]
            defaults = function.defaults or none, function.kwdefaults or none
            known["made_here"] = variables.TupleVariable([variables.TupleVariable(cells), *defaults])


def _reader(names: list[str], scope: dict[str, Any]) -> types.FunctionType:
    """Returns these globals as a dict. Dynamo guards on them as it traces it."""
    source = "lambda: {" + ", ".join(f"{name!r}: {name}" for name in names if name.isidentifier()) + "}"
    (code,) = (each for each in compile(source, __file__, "eval").co_consts if isinstance(each, types.CodeType))
    return types.FunctionType(code, scope)
