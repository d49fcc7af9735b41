"""Reads PTX, and SASS as nvdisasm prints it, for faults that no interpreter of the source can show."""

import re
from typing import NamedTuple

_SASS_LINE = re.compile(r"^(\.L\w+):|^\s*/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;", re.MULTILINE)
# These may set a predicate, which comes before the register that they write.
_PREDICATE_FIRST = ("SHFL", "LOP3", "ATOM")
_FACTOR_REGISTERS = 4


class Instruction(NamedTuple):
    """Or a label, with no opcode."""

    label: str
    guard: str
    opcode: str
    operands: str

    def written(self) -> set[int]:
        predicate = r"(?:P[T\d], )?" if self.opcode.startswith(_PREDICATE_FIRST) else ""
        first = re.match(predicate + r"R(\d+),", self.operands)
        return _registers(first, self._result_registers())

    def left_factor(self) -> set[int]:
        """The registers that a product reads as A, unless it reads A from shared memory."""
        return _registers(self.is_product() and re.match(r"R\d+, R(\d+)", self.operands), _FACTOR_REGISTERS)

    def is_product(self) -> bool:
        return self.opcode.startswith("HGMMA")

    def _result_registers(self) -> int:
        name, *modifiers = self.opcode.split(".")
        if self.is_product():
            return int(modifiers[0].split("x")[1]) // 2
        if name == "LDSM" and modifiers[-1] in ("2", "4"):
            return int(modifiers[-1])
        if "128" in modifiers:
            return 4
        return 2 if self.opcode == "CS2R" or {"64", "WIDE"} & set(modifiers) else 1


def _registers(first: re.Match | bool | None, count: int) -> set[int]:
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def instructions_of(sass: str) -> list[Instruction]:
    return [Instruction(*fields) for fields in _SASS_LINE.findall(sass)]


def _returns_from_a_wait(code: list[Instruction], place: int) -> bool:
    """ptxas moves a barrier's retries to the end of the code. Their jump back closes no loop."""
    return not code[place].guard and any("TRYWAIT" in each.opcode for each in code[max(place - 3, 0) : place])


def product_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """The innermost loops around the products. A product outside every loop raises."""
    places = {each.label: place for place, each in enumerate(code) if each.label}
    jumps = [
        range(places[re.search(r"\.L\w+", each.operands)[0]], place + 1)
        for place, each in enumerate(code)
        if each.opcode.split(".")[0] == "BRA" and not _returns_from_a_wait(code, place)
    ]
    products = (place for place, each in enumerate(code) if each.is_product())
    loops = dict.fromkeys(min((span for span in jumps if place in span), key=len) for place in products)
    return [code[span.start : span.stop] for span in loops]


def overwritten_factors(loop: list[Instruction]) -> set[int]:
    """Registers that a product expects to last from before the loop, and that the loop goes on to write."""
    redefined, lasting, overwritten = set(), set(), set()
    for each in loop:
        lasting |= each.left_factor() - redefined
        overwritten |= each.written() & lasting
        if not each.guard:
            redefined |= each.written()
    return overwritten


def under_votes(code: list[Instruction]) -> list[Instruction]:
    """What a warp skips, alone, according to a vote."""
    places, skipped = {each.label: place for place, each in enumerate(code) if each.label}, []
    for vote in (place for place, each in enumerate(code) if each.opcode == "VOTE.ANY" and each.operands[0] == "P"):
        jump = next(place for place in range(vote, len(code)) if code[place].opcode == "BRA")
        skipped += code[jump + 1 : places[re.search(r"\.L\w+", code[jump].operands)[0]]]
    return skipped


def arrivals_follow_barriers(ptx: str) -> list[bool]:
    """For each plain `mbarrier.arrive`: whether nothing but arithmetic lies between it and a barrier before it.

    Triton gives a partition of one warp that warp's own barrier.
    """
    found, is_synchronised = [], False
    for line in ptx.splitlines():
        statement = re.sub(r"^@\S+\s+", "", line.partition("//")[0].strip())
        if statement.startswith("mbarrier.arrive") and "expect_tx" not in statement:
            found.append(is_synchronised)
        elif line.strip().startswith(("bar.sync", "bar.warp.sync")):
            is_synchronised = True
        elif "[" in statement or statement.startswith(("wgmma", "$L__BB")):
            is_synchronised = False
    return found
