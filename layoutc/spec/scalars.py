"""Reads a value as the type that its field needs, in any spelling that has only one meaning."""

from __future__ import annotations

import re
from decimal import Decimal

from layoutc.spec.values import Value, normal_name, quote

_LONGEST_NUMBER = 80
_DECIMAL = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9]*)?(e[-+]?[0-9]{1,2})?")
_PREFIXED = re.compile(r"[-+]?0(x[0-9a-f]+|o[0-7]+|b[01]+)")
UNITS = {"k": 1 << 10, "m": 1 << 20}
WITH_UNIT = r"[1-9][0-9]*[kKmM]"
_AMBIGUOUS = (
    (re.compile(r"[-+]?0[0-9_]+"), "a leading zero means octal to some YAML readers", "Drop the leading zero."),
    (re.compile(r"[-+]?[0-9]+(:[0-9]+)+"), "a colon means base 60 to some YAML readers", "Write a plain number."),
    (
        re.compile(r"[-+]?[1-9][0-9]{0,2}([., '\u00a0\u202f][0-9]{3})+"),
        "the separator may group thousands, start a fraction or divide a list",
        "Write the digits alone, or a list in brackets.",
    ),
)
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)


def integer(value: Value) -> int:
    if not isinstance(value.content, str) or len(value.content) > _LONGEST_NUMBER:
        raise value.expected("a whole number")
    spelling = normal_name(value.content).replace("\N{MINUS SIGN}", "-")
    for form, cause, fix in _AMBIGUOUS:
        if form.fullmatch(spelling):
            raise value.place.error(f"{quote(value.content)} is ambiguous: {cause}", fix)
    if _PREFIXED.fullmatch(spelling):
        return int(spelling, 0)
    if re.fullmatch(f"[-+]?{WITH_UNIT}", spelling):
        return int(spelling[:-1]) * UNITS[spelling[-1]]
    if re.fullmatch(r"[-+]?[0-9][0-9.,]*\s*[km]i?b?", spelling):
        raise value.expected("a whole number", "Write digits and then k (1,024) or M (1,048,576), as in 4k.")
    if _DECIMAL.fullmatch(spelling) and (number := Decimal(spelling)) == int(number):
        return int(number)
    is_name = spelling.isidentifier() and spelling not in (*_BOOLEANS, "nan", "inf", "infinity", "none")
    raise value.expected("a whole number", f"For a parameter, write ${spelling}." if is_name else None)


def integers(value: Value) -> list[int]:
    if not isinstance(value.content, list):
        raise value.expected("a list of whole numbers", "Write it in brackets, as in [8] or [8, 16].")
    return [integer(entry) for entry in value.content]


def boolean(value: Value) -> bool:
    if not isinstance(value.content, str) or normal_name(value.content) not in _BOOLEANS:
        raise value.expected("true or false")
    return _BOOLEANS[normal_name(value.content)]


def text(value: Value) -> str:
    if not isinstance(value.content, str):
        raise value.expected("text")
    return value.content


def word(value: Value) -> str:
    return normal_name(text(value))
