"""A few lines of PTX with their inputs, and how a family of them is run and saved."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from driver import Stopped, TensorMap, launch
from jobs import assemble, isolated

MODULE = (pathlib.Path(__file__).parents[1] / "src/snippet.ptx").read_text()
BLANK = 0xA5A5A5A5
REPEATS = 5


@dataclasses.dataclass
class Snippet:
    id: str
    ptx: str
    dst: np.ndarray
    src: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1, np.uint32))
    grid: int = 1
    block: int = 32
    map: TensorMap | None = None
    n: int | Callable[[np.ndarray], int] = 0
    """A parameter, or how to get it from `dst` after a launch in which it is 0."""
    undefined: bool = False
    """By the manual."""
    alone: bool = False
    """It may hang or fault."""
    table: dict[str, Any] | None = None
    """Of a scalar instruction: its `ptx` and `inputs`, to be saved in that format."""

    def module(self) -> str:
        return MODULE.replace("BODY", self.ptx)


def blank(*shape: int) -> np.ndarray:
    return np.full(shape, BLANK, np.uint32)


def vector(name: str, count: int) -> str:
    return "{" + ",".join(f"{name}{i}" for i in range(count)) + "}"


def transfer(buffer: str, start: int = 0, **counts: int) -> str:
    """Loads from `src`, or stores to `dst`, each thread's row. Capitals name 64-bit registers."""
    lines, offset = [], start
    for name, count in counts.items():
        size = 8 if name.isupper() else 4
        for i in range(count):
            pair = [f"{name}{i}", f"[x+{offset}]"]
            opcode, pair = ("ld", pair) if buffer == "src" else ("st", pair[::-1])
            lines.append(f"{opcode}.b{8 * size} {','.join(pair)};")
            offset += size
    return f"mad.wide.u32 x,thread,{offset - start},{buffer};{''.join(lines)}\n"


def fill_tile(size: int, block: int, buffer: str = "src") -> str:
    """Copies the block's `size` bytes to `tile`, for both proxies."""
    return f"""mad.wide.u32 y,bid,{size},{buffer}; shl.b32 i,tid,2;
FILL: cvt.u64.u32 x,i; add.u64 x,x,y; ld.b32 v,[x]; mov.u32 u,tile; add.u32 u,u,i;
st.shared.b32 [u],v; add.u32 i,i,{4 * block}; setp.lt.u32 p,i,{size}; @p bra FILL;
fence.proxy.async; bar.sync 0;
"""


def run(snippet: Snippet, cubin: bytes) -> tuple[int, list[np.ndarray]]:
    """Returns `n`, and `dst` after each launch."""

    def once(n: int) -> np.ndarray:
        buffers, sizes = [snippet.src, snippet.dst], {"grid": snippet.grid, "block": snippet.block}
        return launch(cubin, "snippet", buffers, [n, snippet.map], **sizes)[1]

    n = snippet.n(once(0)) if callable(snippet.n) else snippet.n
    return n, [once(n) for _ in range(REPEATS)]


def record(snippets: Sequence[Snippet], path: pathlib.Path) -> None:
    cubins = assemble([snippet.module() for snippet in snippets])
    jobs = [functools.partial(run, *pair) for pair in zip(snippets, cubins, strict=True)]
    if any(snippet.alone for snippet in snippets):
        results = isolated(jobs)
    else:
        (results,) = isolated([lambda: [job() for job in jobs]])
        if isinstance(results, Stopped):
            raise results
    arrays = {}

    def keep(array: np.ndarray) -> str:
        """Equal arrays are saved once."""
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
        arrays[name[:8]] = array
        return name[:8]

    lines = [describe(*pair, keep) for pair in zip(snippets, results, strict=True)]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    path.with_suffix(".jsonl").write_text(text)
    np.savez_compressed(path.with_suffix(".npz"), **arrays)


def describe(it: Snippet, result: Any, keep: Callable[[np.ndarray], str]) -> dict[str, Any]:
    if it.table:
        inputs = it.table["inputs"]
        output = keep(result[1][0][: len(inputs[0])])
        return {"ptx": it.table["ptx"], "inputs": [*map(keep, inputs)], "output": output}
    line = {"id": it.id, "ptx": it.ptx, "grid": it.grid, "block": it.block}
    line |= {"src": keep(it.src), "dst": keep(it.dst)}
    if it.map:
        fields = dataclasses.asdict(it.map) | {"buffer": ["src", "dst"][it.map.buffer]}
        line["map"] = {key: value for key, value in fields.items() if value is not None}
    if it.undefined:
        line["undefined"] = True
    if isinstance(result, Stopped):
        return line | {"stop": str(result)}
    n, (first, *others) = result
    if any((other != first).any() for other in others):
        line["varies"] = True
    return line | ({"n": n} if n else {}) | {"dst_after": keep(first)}
