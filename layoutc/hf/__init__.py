"""Runs the attention of a transformers model under a pattern."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("layoutc.hf needs transformers: pip install 'layoutc[hf]'", name="transformers")

from layoutc.hf.fitting.search import fit
from layoutc.hf.generation import Cache
from layoutc.hf.models import apply, remove

__all__ = ["Cache", "apply", "fit", "remove"]
