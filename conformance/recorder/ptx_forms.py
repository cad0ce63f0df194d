"""Draws PTX instructions from the table of legal forms, and from just outside it."""

import dataclasses
import itertools
import pathlib
import random
import re
from collections.abc import Iterator

TABLE = pathlib.Path(__file__).parents[2] / "frontend/src/legality"
DECLARATIONS = """\
.reg .pred p<9>; .reg .b8 c<9>; .reg .b16 h<9>; .reg .b32 r<129>; .reg .b64 d<9>; .reg .b128 q<9>;
.reg .u16 w<9>; .reg .u32 u<9>; .reg .s32 s<9>; .reg .u64 l<9>;
.reg .f16 e<9>; .reg .f16x2 x<9>; .reg .f32 f<129>; .reg .f64 g<9>; \
.reg .v2 .b32 v2; .reg .v4 .f32 v4;
.shared .align 128 .b8 in_shared[1024]; .local .align 16 .b8 in_local[64];
"""
REGISTERS = {1: "p", 4: "c", 8: "c", 16: "h", 32: "r", 64: "d", 128: "q"}
SCALARS = "p1 !p1 c1 h1 r1 d1 q1 w1 u1 s1 l1 e1 x1 f1 g1 0 1 2 5 16 33 -1 300 1.5 0f3F800000 _"
ODD = "%tid.x %clock64 r1+4 -r1 r1.b0 v2 v4 v4.x in_shared in_global+4 r1|p1 p1|p2 {r1} [d1] L"
ADDRESSES = "[d1] [h1] [f1] [d1+16] [64] [in_shared] [in_global] [in_local] [in_const] [k_0] d1"
STRAYS = "rn rz rni ftz sat relu approx cc v2 v4 global shared local relaxed volatile gpu cta sync \
aligned uni noftz satfinite L2::cache_hint"
STANDARD = "u8 s8 u16 s16 u32 s32 u64 s64 f16 bf16 f32 f64"
PACKED = "f16x2 bf16x2 f32x2 tf32 e4m3x2 e5m2x2 e2m1x2 e2m3x2 e3m2x2 ue8m0x2 s2f6x2 e4m3x4"
TYPES = f"{STANDARD} {PACKED} pred b8 b16 b32 b64 b128 u16x2 s16x2 u8x4 s8x4".split()
TYPE = re.compile(r"pred|(?:[bus]|b?f|tf)(\d+)(?:x(\d+).*)?|(u?e\dm\d(?:p4)?|s2f6)(?:x(\d))?")
# `ptxas` gives up at a syntax error or a crash, so each would cost a run.
# The per-CTA registers need a directive, and `st.bulk` fails on a variable only in live code.
UNPARSED = re.compile(
    r"perctamemory|st.bulk.*\[in_|mma\S* _|, (_|\w+\|\w+)[,;]|[{,]!|(\.(row|col)\b.*){3}"
)


@dataclasses.dataclass
class Row:
    name: str
    slots: list[str]
    operands: str


def rows() -> list[Row]:
    files = re.findall(r'include_str!\("(.*)"\)', (TABLE / "table.rs").read_text())
    texts: dict[str, str] = {}
    found, names = [], []
    for line in "".join((TABLE / file).read_text() for file in files).splitlines():
        line = re.sub(r"(?<=.)\$(\w+)", lambda match: texts[match[1]], line)
        if line.startswith("$"):
            name, text = line[1:].split(" = ", 1)
            texts[name] = text
        elif re.match(r"[^ #]", line):
            names = line[:-1].split(", ")
        elif ";" in line and not line.lstrip().startswith("#"):
            slots, operands = line.split(";")[:2]
            found += [Row(name, slots.split(), operands.strip()) for name in names]
    return found


def bits(name: str) -> int:
    """Of the register that holds a type. 0 for any other modifier."""
    match = TYPE.fullmatch(name)
    if not match:
        return 0
    element = int(match[1] or (4 if match[3] == "e2m1" else 8 if match[3] else 1))
    return element * int(match[2] or match[4] or 1)


def split(text: str, separator: str) -> list[str]:
    """At each separator that is in no brackets."""
    parts: list[str] = []
    for part in text.split(separator):
        if parts and len(re.findall(r"[\[{]", parts[-1])) > len(re.findall(r"[]}]", parts[-1])):
            parts[-1] += separator + part
        else:
            parts.append(part)
    return parts


class Drawer:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def number(self, match: re.Match[str]) -> str:
        first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
        return str(self.random.choice([*range(first, last + 1, step)[:6], last // step * step]))

    def word(self, slot: str) -> str:
        choice = self.random.choice(slot.strip("{.}").split("|"))
        return re.sub(r"<(\d+)\.\.(\d+)(?:/(\d+))?>", self.number, choice)

    def modifiers(self, row: Row) -> list[str]:
        share = self.random.choice([0.2, 0.5])
        slots = (it for it in row.slots if it[0] == "." or self.random.random() < share)
        return [self.word(slot) for slot in slots if slot != "*"]

    def operands(self, text: str, modifiers: list[str]) -> list[str]:
        drawn = []
        for operand in filter(None, split(text, ", ")):
            operand, _, condition = operand.partition(" if .")
            is_wanted = not condition or set(condition.split("|")) & set(modifiers)
            if is_wanted and (operand[-1] != "?" or self.random.random() < 0.5):
                drawn.append(self.operand(operand.rstrip("?"), modifiers))
        return drawn

    def operand(self, text: str, modifiers: list[str]) -> str:
        choices = split(text, " or ")
        text = self.random.choice(choices[:1] * 2 + choices)
        types = [it for it in modifiers if bits(it)] or ["b32"]
        if text[0] == "#":
            return self.word(text[1:].replace("4294967295", "1024") or "0|1|8")
        if text[0] == "[":
            space, *more = split(text[1:-1].replace("P", "S"), ", ")
            spaces = [it for it in modifiers if re.match("global|shared|local|const|param", it)]
            space = dict(zip("ST", spaces, strict=False)).get(space, space)
            base = "r7" if space == "tmem" or (space.startswith("shared") and spaces) else "d7"
            return f"[{', '.join([base, *(self.operand(it, modifiers) for it in more)])}]"
        if text[0] == "{":
            count, element = text[1:-1].split(" ", 1)
            found = (re.fullmatch(r"[vx](\d+)|(\d)d|m64n(\d+)k\d+", it) for it in modifiers)
            n = next((int("".join(it.groups(""))) for it in found if it), 1)
            by = int(count[2:] or 0) if count[0] == "n" else 0
            scaled = {"": n, "*": n * by, "/": n // max(by, 1), "-": n - by}
            length = scaled[count[1:2]] if count[0] == "n" else int(count)
            first = self.operand(element.split(" or ")[0], modifiers)
            if count == "n" and n == 1 and "x1" not in modifiers and "1d" not in modifiers:
                return first
            return (
                "{"
                + ",".join(
                    f"{first[0]}{at if first[0] in 'rf' else at % 8}"
                    for at in range(max(length, 1))
                )
                + "}"
            )
        fixed = {"_": "_", "label": "L", "variable": "in_shared", "sreg": "%tid.x", "...": "r1"}
        if text.rstrip("+") in fixed:
            return fixed[text.rstrip("+")]
        if "|" in text and "." not in text:
            return "|".join(self.operand(it, modifiers) for it in text.split("|"))
        name, brace, selector = re.split(r"(\{?\.|$)", text.strip("=%-+"), maxsplit=1)
        name = dict(zip("ABCD", types + types[:1] * 3, strict=False)).get(name, name)
        letter = {"f32": "f", "f64": "g"}.get(name) or REGISTERS.get(bits(name), "r")
        is_selected = selector and (brace == "." or self.random.random() < 0.5)
        return f"{letter}{1 if text[0] == '=' else 2}" + (
            f".{self.word(selector)}" if is_selected else ""
        )

    def spell(self, row: Row, modifiers: list[str]) -> str:
        return spell([row.name, *modifiers], self.operands(row.operands, modifiers))

    def other_modifiers(self, row: Row, vocabulary: list[str]) -> str:
        """One or two steps from the row, with operands to suit."""
        pick, modifiers = self.random.choice, self.modifiers(row)
        for _ in range(pick([1, 1, 1, 2])):
            at = self.random.randrange(len(modifiers) + 1)
            step = pick(["drop", "add", "add", "change", "change", "stray"])
            if step == "drop":
                del modifiers[at : at + 1]
            elif step == "change" and at < len(modifiers):
                is_type = bool(bits(modifiers[at]))
                alike = [it for it in vocabulary if bool(bits(self.word(it))) == is_type]
                modifiers[at] = self.word(pick(pick([alike or TYPES, TYPES]) if is_type else alike))
            else:
                modifiers.insert(
                    at, self.word(pick(STRAYS.split() if step == "stray" else vocabulary))
                )
        return self.spell(row, modifiers)

    def other_order(self, row: Row) -> str:
        modifiers = self.modifiers(row)
        first, *parts = row.name.split(".") + modifiers
        if parts:
            moved = parts.pop(self.random.randrange(len(parts)))
            parts.insert(self.random.randrange(len(parts) + 1), moved)
        return spell([first, *parts], self.operands(row.operands, modifiers))

    def other_operands(self, row: Row) -> str:
        pick, modifiers = self.random.choice, self.modifiers(row)
        operands = self.operands(row.operands, modifiers)
        at = self.random.randrange(len(operands) + 1)
        if at == len(operands):
            operands = pick([operands[:-1], [*operands, pick(["r1", "d1", "1", "p1", "h1"])]])
        elif (vector := re.search(r"\{(.*)\}", operands[at])) and pick([0, 1, 1, 1]):
            parts, other = vector[1].split(","), pick(SCALARS.split())
            changes = [parts[1:] or [other], [*parts, parts[0]], [other] * len(parts)]
            changed = pick([*changes, [*parts[1:], other], [other, *parts[1:]]])
            operands[at] = operands[at].replace(vector[1], ",".join(changed))
        elif operands[at][0] == "[":
            _, comma, rest = operands[at].partition(",")
            address = pick(ADDRESSES.split())
            operands[at] = address[:-1] + comma + rest if comma and address[0] == "[" else address
        else:
            operands[at] = pick(pick([SCALARS, SCALARS, ODD]).split())
        return spell([row.name, *modifiers], operands)

    def neighbours(self, table: list[Row], effort: int) -> Iterator[str]:
        vocabularies: dict[str, set[str]] = {}
        for row in table:
            words = (it for slot in row.slots for it in slot.strip("{.}").split("|"))
            vocabularies.setdefault(row.name.split(".")[0], {"sync"}).update(words)
        for row in table:
            vocabulary = sorted(vocabularies[row.name.split(".")[0]] - {"*"})
            for _ in range(effort * (1 + len(row.slots) // 3)):
                yield self.spell(row, self.modifiers(row))
                yield self.other_order(row)
                for _ in range(3):
                    yield self.other_modifiers(row, vocabulary)
                    yield self.other_operands(row)

    def constants(self, table: list[Row]) -> Iterator[str]:
        """Each operand that has a range, with values in and around it."""
        for row in (it for it in table if re.search(r"#[<\d]", it.operands)):
            modifiers = self.modifiers(row)
            operands = self.operands(row.operands, modifiers)
            for at in range(max(len(operands) - 4, 0), len(operands)):
                for value in ("-16", "3", "4", "40", "4096"):
                    changed = [*operands[:at], value, *operands[at + 1 :]]
                    yield spell([row.name, *modifiers], changed)

    def products(self, table: list[Row]) -> Iterator[str]:
        """Every type with every rounding, which owes nothing to the table's rows."""

        def each(name: str, operands: str, *slots: str) -> Iterator[str]:
            for words in itertools.product(*(it.split(" ") for it in slots)):
                yield self.spell(Row(name, [], operands), [it for it in words if it])

        counts = {"=A, A": "abs neg rcp sqrt rsqrt sin cos lg2 ex2 tanh"}
        counts |= {"=A, A, A": "add sub mul div min max", "=A, A, A, A": "fma mad"}
        floats = "f16 f16x2 bf16 bf16x2 f32 f32x2 f64"
        for operands, names in counts.items():
            for name in names.split():
                yield from each(name, operands, " rn rz approx", " ftz", " sat relu", floats)
        for name, operands in sorted({(it.name, it.operands) for it in table}):
            if re.fullmatch(r"=A(, A)+", operands):
                yield from each(name, operands, " sat", " ".join(TYPES[:8] + TYPES[-10:]))
        yield from each("cvt", "=A, B", " rn rp rzi", " ftz", " sat", STANDARD, STANDARD)
        for operands in ("=A, B", "=A, B, B"):
            for pair in ((PACKED + " f16 bf16", "f32 f16x2 bf16x2"), ("f16x2 bf16x2", PACKED)):
                yield from each("cvt", operands, " rn rz rp rna", " relu", " satfinite", *pair)


def spell(parts: list[str], operands: list[str]) -> str:
    return f"{'.'.join(parts)} {', '.join(operands)}".strip() + ";"


def special_registers(table: list[Row], drawer: Drawer) -> Iterator[str]:
    for row, part, ty in itertools.product(table, ["", ".x"], ["u16", "u32", "b64", "pred"]):
        yield f"mov.{ty} {REGISTERS[bits(ty)]}1, {drawer.word(row.name)}{part};"


def draw(seed: int, effort: int) -> list[str]:
    """`effort` is about how many legal instructions are drawn from each row."""
    drawer, table = Drawer(seed), rows()
    registers = [row for row in table if row.name[0] == "%"]
    table = [row for row in table if row.name[0] != "%" and "..." not in row.operands]
    drawn = {*drawer.neighbours(table, effort), *drawer.constants(table), *drawer.products(table)}
    drawn.update(special_registers(registers, drawer))
    return sorted(form for form in drawn if not UNPARSED.search(form))
