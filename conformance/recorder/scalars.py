"""Tables of scalar instructions, and digests of sweeps."""

import itertools
import re
from collections.abc import Iterator

import numpy as np
from snippets import Snippet, blank
from values import corners, generator, noise, operands

APPROXIMATIONS = ("rcp.approx.ftz.f64", "rsqrt.approx.ftz.f64", "rsqrt.approx.f64")
ARITIES = {"add": 2, "sub": 2, "mul": 2, "fma": 3, "div": 2, "rcp": 1, "sqrt": 1}
SELECTORS = ("", ".b0", ".b1", ".b2", ".b3", ".h0", ".h1")


def table(instruction: str, inputs: list[np.ndarray]) -> Snippet:
    """The operands and the result have one width."""
    rows, size = len(inputs[0]), inputs[0].itemsize
    name, bits = "A" if size == 8 else "a", f"b{8 * size}"
    src = np.pad(np.stack(inputs, axis=1), [(0, -rows % 32), (0, 0)])
    ptx = f"mad.wide.u32 x,thread,{src[0].nbytes},src;"
    ptx += "".join(f"ld.{bits} {name}{i + 1},[x+{size * i}];" for i in range(len(inputs)))
    ptx += f"{instruction.replace('%', name)}; mad.wide.u32 x,thread,{size},dst;"
    ptx += f"st.{bits} [x],{name}0;"
    fields = {"grid": len(src) // 32, "table": {"ptx": instruction, "inputs": inputs}}
    return Snippet(instruction, ptx, np.zeros(len(src), src.dtype), src, **fields)


def plain(opcode: str, arity: int, dtype: str) -> Snippet:
    sources = ", ".join(f"%{i + 1}" for i in range(arity))
    return table(f"{opcode} %0, {sources}", operands(dtype, arity, 240))


def doubles() -> Iterator[Snippet]:
    yield from (plain(f"{name}.rn.f64", arity, "f64") for name, arity in ARITIES.items())
    for name, rounding in itertools.product(("add", "sub"), ("rz", "rm", "rp")):
        yield plain(f"{name}.{rounding}.f64", 2, "f64")
    for name, arity in {"min": 2, "max": 2, "copysign": 2, "neg": 1, "abs": 1}.items():
        yield plain(f"{name}.f64", arity, "f64")
    rng = generator("approximations")
    # The ends of the range, with and without a lower word, and subnormals of every size.
    ends = [
        sign << 63 | exponent << 52 | fraction
        for sign in (0, 1)
        for exponent in (0, 1, 2, 53, 1022, 1023, 1024, 2043, 2044, 2045, 2046, 2047)
        for fraction in (0, 1, 2**32 - 1, 2**32, 2**51, 2**52 - 2**32, 2**52 - 1)
    ]
    subnormal = noise(rng, "f64", 208) >> (12 + np.arange(208, dtype=np.uint64) % 52)
    column = [corners("f64"), np.array(ends, np.uint64), subnormal, noise(rng, "f64", 1024)]
    yield from (table(f"{it} %0, %1", [np.concatenate(column)]) for it in APPROXIMATIONS)


def directed() -> Iterator[Snippet]:
    for name, rounding in itertools.product(list(ARITIES)[2:], ("rz", "rm", "rp")):
        yield plain(f"{name}.{rounding}.f64", ARITIES[name], "f64")


def packed() -> Iterator[Snippet]:
    signs = ("u32", "s32")
    forms = {f"sad.{sign}": 3 for sign in signs}
    for sign, half in itertools.product(signs, ("lo", "hi")):
        forms |= {f"mul24.{half}.{sign}": 2, f"mad24.{half}.{sign}": 3}
        forms |= {f"dp2a.{half}.{sign}.{other}": 3 for other in signs}
        forms |= {f"dp4a.{sign}.{other}": 3 for other in signs}
    for mode in ("clamp", "wrap"):
        forms |= {f"bmsk.{mode}.b32": 2} | {f"szext.{mode}.{sign}": 2 for sign in signs}
    forms |= {f"{op}.{sign}16x2": 2 for op in ("add", "min", "max") for sign in "us"}
    forms |= {f"cvt.pack.sat.{sign}16.s32": 2 for sign in "us"}
    forms |= {f"cvt.pack.sat.{sign}{bits}.s32.b32": 3 for sign in "us" for bits in (2, 4, 8)}
    yield from (plain(opcode, arity, "u32") for opcode, arity in forms.items())


def sweeps() -> Iterator[Snippet]:
    """Each thread hashes its results for 2^13 upper words, with lower words that look random."""
    ranges = {
        "every upper word from 1 to 4": "add.u32 u,i,0x3ff00000;",
        "every sign and exponent": "mul.lo.u32 u,i,0x85ebca6b;",
        "subnormals": "shr.u32 u,i,1;",
    }
    for opcode, (label, upper) in itertools.product(APPROXIMATIONS, ranges.items()):
        ptx = f"""mov.u64 z,0; mov.u32 i,tid;
NEXT: {upper} mul.lo.u32 v,i,0x9e3779b1; mov.b64 x,{{v,u}}; {opcode} y,x;
xor.b64 z,z,y; mul.lo.u64 z,z,0x9e3779b97f4a7c15; shr.u64 y,z,29; xor.b64 z,z,y;
add.u32 i,i,256; setp.lt.u32 p,i,{2**21}; @p bra NEXT; mad.wide.u32 x,tid,8,dst; st.b64 [x],z;"""
        yield Snippet(f"{opcode}, {label}", ptx, blank(256, 2), block=256)
    constants = enumerate(np.array([3, 0.7, 1e300, 1e-310, -5.5, 1 + 2**-30]).view(np.uint64))
    stores = [f" y,0d{bits:016x}; st.b64 [dst+{8 * i}],y;" for i, bits in constants]
    for opcode in APPROXIMATIONS:
        ptx = "".join(opcode + rest for rest in stores)
        yield Snippet(f"{opcode}, constants", ptx, blank(len(stores), 2), block=1)


def video_forms(rng: np.random.Generator) -> Iterator[str]:
    """One random form of each video instruction."""

    def any_of(*options: str) -> str:
        return options[rng.integers(len(options))]

    def types(count: int) -> str:
        return "".join(any_of(".u32", ".s32") for _ in range(count))

    def comparison() -> str:
        return types(2) + any_of(".eq", ".ne", ".lt", ".le", ".gt", ".ge")

    def sources(sign: str = "") -> str:
        return f"{sign}%1{any_of('', *SELECTORS)}, %2{any_of('', *SELECTORS)}"

    names = ("vadd", "vsub", "vabsdiff", "vmin", "vmax")
    heads = [name + types(3) + any_of("", ".sat") for name in names] + [f"vset{comparison()}"]
    for name in ("vshl", "vshr"):
        heads.append(f"{name}{types(2)}.u32{any_of('', '.sat')}{any_of('.clamp', '.wrap')}")
    for head in heads:
        yield any_of(
            f"{head} %0, {sources()}",
            f"{head}{any_of('.add', '.min', '.max')} %0, {sources()}, %3",
            f"{head} %0{any_of(*SELECTORS[1:])}, {sources()}, %3",
        )
    for plus, product, addend in ("", "", ""), (".po", "", ""), ("", "-", ""), ("", "", "-"):
        head = f"vmad{types(3)}{plus}{any_of('', '.sat')}{any_of('', '.shr7', '.shr15')}"
        yield f"{head} %0, {sources(product)}, {addend}%3"
    for lanes, name in itertools.product((2, 4), (*names, "vavrg", "vset")):
        letter = ".h" if lanes == 2 else ".b"
        head = comparison() + any_of("", ".add")
        if name != "vset":
            head = types(3) + any_of("", ".sat", ".add")
        chosen = int(rng.integers(1, 2**lanes))
        mask = letter + "".join(str(i) for i in reversed(range(lanes)) if chosen >> i & 1)
        a, b = (letter + "".join(map(str, rng.integers(0, 2 * lanes, lanes))) for _ in "ab")
        yield f"{name}{lanes}{head} %0{any_of('', mask)}, %1{any_of('', a)}, %2{any_of('', b)}, %3"


def video() -> Iterator[Snippet]:
    rng = generator("video")
    columns = [np.concatenate([it[:256:5], it[256:]]) for it in operands("u32", 3, 76)]
    for form in dict.fromkeys(form for _ in range(12) for form in video_forms(rng)):
        yield table(form, columns[: len(re.findall("%", form)) - 1])
