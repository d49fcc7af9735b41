"""Lets `torch.compile` follow `closures`, which then guards on every fact. Importing this imports Dynamo."""

from __future__ import annotations

import types
from collections.abc import Callable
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


def _open_function(context: Any) -> None:
    """Sets two locals of `fetch`. Dynamo gives traced code no way to the variables of a function that it has made."""
    try:
        translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        known, none = translator.symbolic_locals, variables.ConstantVariable.create(None)
        function = known["value"].realize()
        scope = function.get_globals()
        entries = ", ".join(f"{name!r}: {name}" for name in known["key"].as_python_constant() if name in scope)
        (code,) = filter(
            lambda each: isinstance(each, types.CodeType), compile(f"lambda: {{{entries}}}", __file__, "eval").co_consts
        )
        known["read_globals"] = variables.UserFunctionVariable(types.FunctionType(code, scope))
        if isinstance(function, variables.NestedUserFunctionVariable):
            cells = getattr(function.closure, "items", ())
            contents = variables.TupleVariable([translator.output.side_effects.load_cell(cell) for cell in cells])
            known["made_here"] = variables.TupleVariable(
                [contents, function.defaults or none, function.kwdefaults or none]
            )
    except (AttributeError, KeyError, TypeError) as error:
        problem = f"layoutc cannot read a score_mod under torch.compile in torch {torch.__version__}"
        raise NotImplementedError(f"{problem}. Make the call outside the compiled function.") from error
