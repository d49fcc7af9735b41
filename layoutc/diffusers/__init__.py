"""Runs the self-attention of a diffusers transformer under a pattern."""

import importlib.util

if importlib.util.find_spec("diffusers") is None:
    raise ModuleNotFoundError("layoutc.diffusers needs diffusers: pip install 'layoutc[diffusers]'", name="diffusers")

from layoutc.diffusers.models import apply, remove

__all__ = ["apply", "remove"]
