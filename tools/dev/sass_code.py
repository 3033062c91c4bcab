"""Reads a kernel's machine code: the ways through it, and the addresses that a warp stores to on one."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

INSTRUCTION_BYTES = 16
SECTOR_BYTES = 32
WARP = 32
WORD = 0xFFFFFFFF


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[str, ...]
    conditional: bool
    target: int | None  # the index that it branches to

    def width(self, kind: str) -> int:
        """In bytes, or 0 if it is no access of this kind."""
        if not self.opcode.startswith(kind):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4


Code = list[Instruction]


def parse(listing: str) -> Code:
    code = []
    for guard, opcode, text in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([^\s;]+)([^;]*);", listing):
        operands = tuple(operand.strip() for operand in text.replace(".reuse", "").split(","))
        is_branch = opcode.startswith("BRA")
        target = int(operands[-1], 16) // INSTRUCTION_BYTES if is_branch else None
        code.append(Instruction(opcode, operands, bool(guard) or (is_branch and len(operands) > 1), target))
    return code


def successors(code: Code, index: int) -> list[int]:
    """Where a thread may go on to, unless it is in a slow path, which calls or loops."""
    instruction = code[index]
    if instruction.target is not None and instruction.target <= index:
        return []
    ends = instruction.target is not None or instruction.opcode.startswith(("CALL", "EXIT", "RET", "BRX"))
    following = [index + 1] if instruction.conditional or not ends else []
    diverged = instruction.opcode == "BRA.DIV"
    return following if instruction.target is None or diverged else [*following, instruction.target]


def longest_way(code: Code, start: int, goal: int) -> Code:
    """From one instruction up to another, through no loop."""
    best: dict[int, tuple[int, int]] = {start: (0, start)}  # the length, and the instruction before
    for index in range(start, goal):
        if index in best:
            for successor in successors(code, index):
                best[successor] = max(best.get(successor, (0, 0)), (best[index][0] + 1, index))
    way = []
    while goal != start:
        goal = best[goal][1]
        way.append(code[goal])
    return way[::-1]


@dataclass(frozen=True)
class Round:
    head: int
    tail: int
    way: Code


def usual_rounds(code: Code, longest_loop: int) -> Iterator[Round]:
    """For each loop and each choice of its accesses, the shortest way, which passes the slow paths by."""
    for tail, instruction in enumerate(code):
        head = instruction.target
        if head is not None and 0 < tail - head < longest_loop:
            yield from (Round(head, tail, [*way, instruction]) for way in shortest_ways(code, head, tail))


def shortest_ways(code: Code, head: int, tail: int) -> list[Code]:
    def cost(way: Code) -> tuple[int, int]:
        """A way that skips a store to shared memory leaves work undone."""
        return -sum(each.opcode.startswith("STS") for each in way), len(way)

    inner_heads = {to for at in range(head, tail) if (to := code[at].target) is not None and head < to <= at}
    ways: dict[int, dict[tuple[int, ...], Code]] = {head: {(): []}}
    for index in range(head, tail):
        instruction = code[index]
        arrived = ways.pop(index, {})
        loaded = instruction.width("LDG")
        if loaded == 2 or (loaded and "STRONG" not in instruction.opcode):  # one element, or the plan
            continue
        if index in inner_heads:
            continue
        access = (index,) if loaded or instruction.width("STG") else ()
        for successor in successors(code, index):
            best = ways.setdefault(successor, {})
            for accesses, way in arrived.items():
                key, offer = accesses + access, [*way, instruction]
                best[key] = min(offer, best[key], key=cost) if key in best else offer
    return list(ways.get(tail, {}).values())


def lookup_table(a: int, b: int, c: int, table: int) -> int:
    rows = [row for row in range(8) if table >> row & 1]
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


# What makes the low word of an address. The U of the uniform datapath is left out.
OPERATIONS: dict[str, Callable[..., int]] = {
    r"MOV|R2UR": lambda a: a,
    r"IMAD(\.(MOV|SHL|IADD|WIDE))?(\.U32)?": lambda a, b, c: a * b + c,
    r"IADD3|VIADD": lambda *terms: sum(terms),
    r"LEA": lambda a, b, shift: (a << shift) + b,
    r"LEA\.HI": lambda a, b, high, shift: ((high << 32 | a) << shift >> 32) + b,
    r"SHF\.L\.U32": lambda a, shift, _high: a << shift,
    r"SHF\.R\.U32\.HI": lambda _low, shift, a: a >> shift,
    r"LOP3\.LUT": lookup_table,
}


@dataclass(frozen=True)
class Store:
    array: int  # the same for the stores through one pointer
    width: int
    addresses: list[int]

    def fills_its_sectors(self) -> bool:
        written = {address + byte for address in self.addresses for byte in range(self.width)}
        return len(written) == SECTOR_BYTES * len({byte // SECTOR_BYTES for byte in written})


class Warp:
    """Follows the integers of a block's first warp. What all lanes load alike is taken to be aligned."""

    def __init__(self) -> None:
        self.registers: dict[str, list[int] | None] = {"RZ": [0] * WARP, "URZ": [0] * WARP}
        self.loads = 0

    def stores(self, way: Code) -> Iterator[Store]:
        for instruction in way:
            if width := instruction.width("STG"):
                pointer, offset = self.address(instruction.operands[0])
                if pointer is None:
                    raise ValueError(f"cannot follow the address of {instruction}")
                yield Store(pointer[0], width, [lane + offset for lane in pointer])
            else:
                self.execute(instruction)

    def address(self, operand: str) -> tuple[list[int] | None, int]:
        terms = operand.rpartition("[")[2].rstrip("]").replace(".64", "").split("+")
        offset = sum(int(term, 16) for term in terms if "0x" in term)
        return self.combine(lambda *values: sum(values), ["RZ", *(t for t in terms if "0x" not in t)]), offset

    def value(self, operand: str) -> list[int] | None:
        if re.fullmatch(r"-?0x[0-9a-f]+", operand):
            return [int(operand, 16) & WORD] * WARP
        if operand.startswith("-"):
            return self.combine(lambda a: -a, [operand[1:]])
        return self.registers.get(operand)

    def combine(self, operation: Callable[..., int], operands: list[str]) -> list[int] | None:
        known = [value for value in map(self.value, operands) if value is not None]
        if len(known) < len(operands):
            return None
        return [operation(*lane) & WORD for lane in zip(*known, strict=True)]

    def result(self, opcode: str, sources: list[str]) -> list[int] | None:
        if opcode in ("S2R", "S2UR"):
            return list(range(WARP)) if sources == ["SR_TID.X"] else [0] * WARP
        if opcode.startswith("LD"):
            pointer, _ = self.address(sources[0])
            self.loads += 1
            return [self.loads << 16] * WARP if pointer and len(set(pointer)) == 1 else None
        if opcode == "SHFL.IDX" and sources[1] == "RZ":
            lanes = self.value(sources[0])
            return [lanes[0]] * WARP if lanes else None
        operation = next((each for name, each in OPERATIONS.items() if re.fullmatch(name, opcode)), None)
        return self.combine(operation, sources) if operation else None

    def execute(self, instruction: Instruction) -> None:
        operands = [each for each in instruction.operands if not re.fullmatch(r"!?U?P[\dT]", each)]
        written = re.fullmatch(r"(U?R)(\d+)", operands[0]) if operands else None
        opcode = instruction.opcode.removeprefix("U")
        if not written or re.match(r"[A-Z]SETP|FCHK|R2P|BRA|WARPSYNC", opcode):  # these only read registers
            return
        is_load = opcode.startswith("LD")
        loaded = instruction.width("LD") or instruction.width("ULD")
        words = 2 if "WIDE" in opcode or opcode == "CS2R" else max(loaded // 4, 1)
        results = [self.result(opcode, operands[1:]) if is_load or i == 0 else None for i in range(words)]
        for i, result in enumerate(results):
            self.registers[f"{written[1]}{int(written[2]) + i}"] = result
