"""Lets `torch.compile` follow `closures`, which then guards on every fact. Importing this imports Dynamo."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.source import AttrSource
from torch.fx.experimental.symbolic_shapes import guard_scalar

from layoutc.tracing import closures


@torch.compiler.assume_constant_result
def once(function: Callable[..., Any], argument: Any) -> Any:
    """Runs while the graph is traced, and is not itself traced."""
    return function(argument)


def describe(value: Any, may_all_learn: bool) -> tuple[Any, ...]:
    """With no symbolic numbers: a trace holds for one value of each."""
    described: Any = None
    comptime(_describe_function)
    if described is not None:
        return described
    fact = closures.describe(value, may_all_learn)
    if fact[0] == "tensor":
        return fact[0], tuple([guard_scalar(size) for size in fact[1]]), *fact[2:]
    return (fact[0], guard_scalar(fact[1]), *fact[2:]) if fact[0] == "number" else fact


def fetch(value: Any, how: str, key: Any) -> Any:
    readers: Any = None
    made_here: Any = None
    member: Any = None
    if how == "attribute":
        comptime(_open_autograd_function)
    if member is not None:
        return member[0]
    if how == "variables":
        comptime(_open_function)
    if readers is None:  # As also after a graph break.
        return closures.fetch(value, how, key)
    if made_here is None:
        made_here = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__, value.__kwdefaults__
    found = {name: read() for name, read in zip(key, readers, strict=True) if read is not None}
    return closures.variables_of(value.__code__, found, *made_here)


@contextlib.contextmanager
def _inside_dynamo(context: Any) -> Iterator[Any]:
    """Gives its translator, whose `symbolic_locals` are those of the function that called `comptime`."""
    try:
        yield context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    except (AttributeError, KeyError, TypeError) as error:
        problem = f"layoutc cannot read a score_mod under torch.compile in torch {torch.__version__}"
        raise NotImplementedError(f"{problem}. Make the call outside the compiled function.") from error


def _describe_function(context: Any) -> None:
    """Sets `described` for one that traced code cannot look into: one that it made, torch's, or an autograd one."""
    with _inside_dynamo(context) as translator:
        known, constant = translator.symbolic_locals, variables.ConstantVariable.create
        value = known["value"].realize()
        if isinstance(value, variables.NestedUserFunctionVariable):
            known["described"] = variables.TupleVariable([constant("function"), constant(value.get_code())])
        elif isinstance(value, variables.TorchInGraphFunctionVariable):
            known["described"] = variables.TupleVariable([constant("value"), value])
        elif isinstance(value, variables.AutogradFunctionVariable):
            getter = variables.UserFunctionVariable(cast(types.FunctionType, lambda: value.fn_cls))
            known["described"] = variables.TupleVariable([constant("class getter"), getter])
        elif _is_apply(value):
            known["described"] = variables.TupleVariable([constant("method")])


def _is_apply(value: Any) -> bool:
    is_attribute = isinstance(value, variables.GetAttrVariable)
    return is_attribute and isinstance(value.obj, variables.AutogradFunctionVariable) and value.name == "apply"


def _open_autograd_function(context: Any) -> None:
    """Sets `member` in `fetch`. Dynamo lets traced code call an autograd function, and look at none of it."""
    with _inside_dynamo(context) as translator:
        known, build = translator.symbolic_locals, variables.VariableTracker.build
        value, key = known["value"].realize(), known["key"].as_python_constant()
        if _is_apply(value):
            found = value.obj if key == "__self__" else variables.UserFunctionVariable(closures.APPLY)
        elif isinstance(value, variables.AutogradFunctionVariable) and key != "apply" and hasattr(value.fn_cls, key):
            found = build(translator, getattr(value.fn_cls, key), value.source and AttrSource(value.source, key))
        else:
            return
        known["member"] = variables.TupleVariable([found])


def _open_function(context: Any) -> None:
    """Sets two locals of `fetch`. Dynamo gives traced code no way to the variables of a function that it has made."""
    with _inside_dynamo(context) as translator:
        known, none = translator.symbolic_locals, variables.ConstantVariable.create(None)
        scope = (function := known["value"].realize()).get_globals()
        names = known["key"].as_python_constant()
        known["readers"] = variables.TupleVariable([_reader(name, scope) if name in scope else none for name in names])
        if isinstance(function, variables.NestedUserFunctionVariable):
            cells = [translator.output.side_effects.load_cell(each) for each in getattr(function.closure, "items", ())]
            defaults = function.defaults or none, function.kwdefaults or none
            known["made_here"] = variables.TupleVariable([variables.TupleVariable(cells), *defaults])


def _reader(name: str, scope: dict[str, Any]) -> Any:
    """A function that returns this global. Dynamo guards on it as it traces that."""
    code = (lambda: torch).__code__.replace(co_names=(name,))
    return variables.UserFunctionVariable(types.FunctionType(code, scope))
