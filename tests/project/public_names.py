"""Finds a public name, and spells its signature as the docs do."""

import inspect
import pkgutil

resolve = pkgutil.resolve_name


def signature_of(value):
    """Without annotations or `self`. Empty for what cannot be called."""
    if not callable(value):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"]))
