"""Spec files: patterns read from and written to YAML and JSON."""

from layoutc.spec.reader import from_plain, load, loads, use
from layoutc.spec.sources import preset_names
from layoutc.spec.writer import dumps, save, to_plain

__all__ = ["dumps", "from_plain", "load", "loads", "preset_names", "save", "to_plain", "use"]
