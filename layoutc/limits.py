"""Every limit that layoutc enforces. docs/limits.md documents them."""

import os

MAX_SPEC_BYTES = 1 << 20
MAX_PATTERN_DEPTH = 64
MAX_PATTERN_NODES = 100_000
MAX_EXPRESSION_CHARACTERS = 10_000
MAX_EXPRESSION_DEPTH = 100
MAX_EXPRESSION_STEPS = 10_000
MAX_TOKENS = 1 << 24
MAX_HEAD_DIM = 576
PAGE_MULTIPLE = 16
MAX_BIAS_TERMS = 4
MAX_INPUTS = 4
MAX_CAPTURED_TENSORS = 8
MAX_DRAWS_ON_DEVICE = 1024
MAX_LAYOUTS_IN_MEMORY = 256
MAX_LAYOUT_BYTES_IN_MEMORY = 1 << 30
MAX_CACHE_ENTRIES = 1024


def bytes_from_environment(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    if not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of bytes, got {text!r}")
    return int(text)


def max_table_bytes() -> int:
    return bytes_from_environment("LAYOUTC_MAX_TABLE_BYTES", 4 << 30)


def max_cache_bytes() -> int:
    return bytes_from_environment("LAYOUTC_MAX_CACHE_BYTES", 2 << 30)


def check_tokens(tokens: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"the sequence has {tokens:,} tokens, over the limit of {MAX_TOKENS:,}")


class TableLimitError(ValueError):
    pass


def check_table_bytes(needed: float, what: str) -> None:
    """Refuses `what` before it is built if it would pass the table limit."""
    limit = max_table_bytes()
    if needed > limit:
        raise TableLimitError(
            f"{what} would need about {_readable(needed)}, over the table limit of {_readable(limit)}. "
            "Use a coarser pattern (see `block`) or fewer tokens, or raise LAYOUTC_MAX_TABLE_BYTES."
        )


def _readable(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
