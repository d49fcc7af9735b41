"""Turns a spec as it was saved into text that a YAML parser reads the way its author meant."""

from __future__ import annotations

import codecs
import json
import re

from layoutc import limits
from layoutc.errors import SpecError

_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*")(?:(\s*):)?')


def clean_text(saved: str | bytes, file: str) -> str:
    check_size(saved, file)
    text = saved if isinstance(saved, str) else decode(saved, file)
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return _json_as_yaml(text) if _is_json(text) else text


def check_size(saved: str | bytes, file: str | None) -> None:
    head = saved[: limits.MAX_SPEC_BYTES + 1]
    if len(head.encode(errors="replace") if isinstance(head, str) else head) > limits.MAX_SPEC_BYTES:
        raise SpecError(
            f"the spec is larger than the limit of {limits.MAX_SPEC_BYTES >> 20} MiB",
            fix="Long lists of positions fit better in a `matrix`.",
            file=file,
        )


def decode(saved: bytes, file: str) -> str:
    # YAML tells its encodings apart just as JSON does: by the byte-order mark, else by the zero bytes.
    encoding = json.detect_encoding(saved)
    try:
        return saved.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding.startswith("utf-8"):
            return saved.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
        raise SpecError(f"not valid {encoding.upper()} ({error.reason})", fix="Save it as UTF-8.", file=file) from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _json_as_yaml(text: str) -> str:
    """Respells what JSON allows and YAML does not (tabs, surrogate pairs, a colon on a later line), line for line."""

    def respell(match: re.Match[str]) -> str:
        escaped = json.loads(match[1]).encode("unicode_escape").decode().replace('"', '\\"')
        return f'"{escaped}"' if match[2] is None else f'"{escaped}": {match[2]}'

    return _JSON_STRING.sub(respell, text).replace("\t", " ")
