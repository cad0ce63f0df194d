"""Prints seeded kernels that lean on alignment, element types and capacity, one JSON line each.

python generate.py SEED COUNT [FAMILY ...]
"""

import json
import math
import random
import sys
from typing import Any

Fields = dict[str, Any]

TARGETS = ("tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e")
BITS = {
    **dict.fromkeys(("float32", "int32", "uint32", "bool"), 32),
    **dict.fromkeys(("bfloat16", "float16", "int16", "uint16"), 16),
    **dict.fromkeys(("int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 8),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
}
COMMON = ("float32", "float32", "int32", "bfloat16", "bfloat16", "int8")
ROWS = (1, 2, 3, 4, 8, 12, 16, 16, 24, 32, 32, 40, 64, 64, 128)
COLUMNS = (32, 64, 100, 128, 128, 128, 128, 192, 256, 256, 256, 384, 512)
LENGTHS = (16, 100, 128, 256, 384, 512, 1000, 1024, 2048, 4096, 8192)
ON_ANY = "add sub mul div rem max min eq ne lt ge select negative abs sign copy fill splat"
ON_FLOATS = "floor ceil round exp exp2 log log1p tanh logistic sqrt rsqrt sin cos tan erf pow"
ON_INTEGERS = "and or xor invert shift_left shift_right shift_right_logical clz population_count"
MIB = 1 << 20


class Generator(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def dtype(self, common: float = 0.7) -> str:
        return self.choice(COMMON if self.chance(common) else list(BITS))

    def shape(self) -> list[int]:
        if self.chance(0.12):
            return [self.choice(LENGTHS)]
        leading = [self.choice((1, 2, 4))] * self.chance(0.25)
        return [*leading, self.choice(ROWS), self.choice(COLUMNS)]

    def tile(self) -> list[int]:
        return [32, self.choice((128, 256))] if self.chance(0.6) else self.shape()

    def start(self, room: int, unit: int) -> int | str:
        """The start of a slice that may move by `room`. A dynamic one is small when it runs."""
        if self.chance(0.6):
            step = self.choice((1, 2, unit // 2, unit, unit, unit * 2))
            return self.randint(0, room // step) * step
        factor = self.choice((2, unit // 2, unit, unit, unit * 2, unit * 4))
        offset = min(room, self.choice((0, 1, unit)))
        forms = [f"n*{factor}", f"multiple_of {factor}", f"n+{offset}"] * 3
        return self.choice([*forms, f"n*128+{offset}", f"n/2*{factor}", "n<<7"])

    def index(self, shape: list[int], drops: float = 0.15) -> list[list[Any]]:
        index: list[list[Any]] = []
        for axis, size in enumerate(shape, -len(shape)):
            unit = 128 if axis == -1 else 8
            if self.chance(0.65 if axis == -1 and len(shape) > 1 else 0.2):
                index.append([0, size])
            elif axis != -1 and self.chance(drops if axis == -2 else 0.7):
                index.append([self.start(size - 1, unit)])
            else:
                sizes = (1, 3, unit // 4, unit // 2, unit, unit, unit, unit * 2, unit * 4)
                part = self.choice([n for n in sizes if n <= size])
                index.append([self.start(size - part, unit), part])
        return index

    def view(self, shape: list[int], dtype: str) -> tuple[list[Any], list[int]]:
        """A view of a reference, and its shape."""
        name = self.choice(("at", "at", "reshape", "bitcast")) if len(shape) > 1 else "at"
        *_, columns = shape
        if name == "bitcast":
            to = self.choice(("int32", "bfloat16", "int8"))
            rows, rest = divmod(shape[-2] * BITS[dtype], BITS[to])
            if not rest:
                return [name, to], [*shape[:-2], rows, columns]
        if name == "reshape":
            size = math.prod(shape)
            tails = ([columns], [columns], [128], [2 * columns], [8, columns], [2, columns])
            tail = self.choice([tail for tail in tails if size % math.prod(tail) == 0])
            reshaped = [size // math.prod(tail), *tail]
            return [name, reshaped], reshaped
        index = self.index(shape)
        return ["at", index], sliced(index)

    def access(self) -> Fields:
        shape, dtype = self.shape(), self.dtype()
        view, seen = self.view(shape, dtype) if self.chance(0.3) else (None, shape)
        index = self.index(seen) if not view or self.chance(0.4) else [[0, n] for n in seen]
        if self.chance(0.2):
            axis = self.choice((-1, -2, -2, -2, 0)) % len(seen)
            stride = self.choice((2, 2, 3, 4))
            size = max(1, seen[axis] // stride)
            index[axis] = [self.start(seen[axis] - (size - 1) * stride - 1, 8), size, stride]
        fields = {"shape": shape, "dtype": dtype, "views": [view] * bool(view), "index": index}
        return fields | {"store": self.chance(0.5), "scratch": self.chance(0.3)}

    def dma(self) -> Fields:
        shape, dtype = self.shape(), self.dtype()
        view, seen = self.view(shape, dtype) if self.chance(0.15) else (None, shape)
        views = [view] if view and view[0] == "reshape" else []
        index = self.index(seen if views else shape)
        part = sliced(index)
        other: Fields = {"shape": part, "views": []}
        if self.chance(0.2):
            other = {"shape": [2, *part], "views": [["at", [["n+0"], *([0, n] for n in part)]]]}
        elif self.chance(0.2) and not views:
            other = {"shape": shape, "views": [["at", index]]}
        spaces = [("hbm", "vmem")] * 5 + [("vmem", "hbm")] * 2
        spaces += [("vmem", "vmem"), ("hbm", "hbm"), ("hbm", "smem"), ("vmem", "smem")]
        first, second = self.choice(spaces)
        ends = [{"space": first, "shape": shape, "views": [*views, ["at", index]]}]
        ends.insert(self.chance(0.6), {"space": second, **other})
        return {"dtype": dtype, "source": ends[0], "target": ends[1]}

    def block(self) -> Fields:
        if self.chance(0.4):
            block: list[Any] = [self.choice((128, 256, 512, 1024, 2048))]
        else:
            block = [None] * self.chance(0.2) + [self.choice((8, 8, 16, 24, 32)), 128]
        shape = [(n or 1) * self.choice((1, 2, 3, 4, 8)) for n in block]
        space = "smem" if self.chance(0.1) else "vmem"
        return {"shape": shape, "dtype": self.dtype(), "block_shape": block, "space": space}

    def elementwise(self) -> Fields:
        dtype = self.dtype(0.3)
        ops = ON_ANY.split() * 2 + (ON_FLOATS if "float" in dtype else ON_INTEGERS).split()
        shape = [] if self.chance(0.2) else self.tile()
        return {"op": self.choice(ops), "shape": shape, "dtype": dtype}

    def convert(self) -> Fields:
        shape = [] if self.chance(0.15) else self.tile()
        return {"shape": shape, "dtype": self.dtype(0.4), "to": self.dtype(0.4)}

    def rearrange(self) -> Fields:
        ops = "sum sum max min argmax transpose transpose reshape broadcast roll concatenate iota"
        op, shape = self.choice([*ops.split(), "bitcast"]), self.tile()
        argument: Any = self.randrange(len(shape))
        if op == "transpose":
            argument = self.sample(range(len(shape)), len(shape))
        elif op == "reshape":
            size = math.prod(shape)
            tails = ([], [shape[-1]], [128], [64], [8, shape[-1]], [2, 128], [1])
            tail = self.choice([tail for tail in tails if size % math.prod(tail) == 0])
            argument = [size // math.prod(tail), *tail]
        elif op == "broadcast":
            shape, argument = [1 if at == argument else n for at, n in enumerate(shape)], shape
        elif op == "bitcast":
            argument = self.dtype()
        elif op in ("sum", "max", "min") and self.chance(0.2):
            argument = None
        return {"op": op, "shape": shape, "dtype": self.dtype(0.5), "argument": argument}

    def matmul(self) -> Fields:
        lhs = self.dtype(0.4)
        rhs = lhs if self.chance(0.75) else self.dtype(0.4)
        usual = "float32" if "float" in lhs + rhs else "int32"
        result = usual if self.chance(0.8) else self.choice((lhs, "float32", "bfloat16", "int32"))
        return {
            "sizes": [self.choice((1, 8, 20, 32, 128)), *self.choices((64, 128, 128, 256), k=2)],
            "dtypes": [lhs, rhs, result],
            "contracted": self.choice(([1, 0], [1, 0], [1, 0], [1, 1], [0, 0])),
            "precision": "highest" if self.chance(0.15) else None,
        }

    def capacity(self) -> Fields:
        space = self.choice(("vmem", "vmem", "vmem", "smem", "smem", "semaphore"))
        if space == "semaphore":
            count = self.choice((8, 64, 256, 400, 500, 600, 1024, 4096, 8192))
            return {"buffers": [[self.choice(("scratch", "scoped")), space, [count], "REGULAR"]]}
        limit = self.choice((None, None, MIB, 8 * MIB, 48 * MIB, 100 * MIB, 200 * MIB))
        total = MIB if space == "smem" else limit or self.choice((16, 32)) * MIB
        count, buffers = self.randint(1, 3), []
        for _ in range(count):
            role = self.choice(("scratch", "scoped", "window" if space == "vmem" else "prefetch"))
            dtype = self.choice(COMMON)
            size = total / count * self.uniform(0.4, 1.4) * 8 / BITS[dtype]
            columns = self.choice((4, 64, 128, 200, 1024))
            rows = size / max(columns, 128 * self.chance(0.8)) / (2 if role == "window" else 1)
            flat = space == "smem" and self.chance(0.5)
            shape = [int(size)] if flat else [math.ceil(rows / 32) * 32, columns]
            buffers.append([role, space, shape, dtype])
        uses = self.choice(([], ["store"], ["store", "load"], *[["store if", "load"]] * 5))
        return {"buffers": buffers, "limit": limit if space == "vmem" else None, "uses": uses}


def sliced(index: list[list[Any]]) -> list[int]:
    return [entry[1] for entry in index if len(entry) > 1]


WEIGHTS = {
    "access": 5,
    "dma": 4,
    "block": 1,
    "elementwise": 3,
    "convert": 2,
    "rearrange": 2,
    "matmul": 2,
    "capacity": 2,
}


def main(seed: str, count: str, *families: str) -> None:
    generator = Generator(seed)
    families = families or tuple(WEIGHTS)
    for number in range(int(count)):
        [family] = generator.choices(families, [WEIGHTS[name] for name in families])
        kernel = {"family": family, **getattr(generator, family)()}
        case = {"id": f"{seed}-{number}", "target": generator.choice(TARGETS), "kernel": kernel}
        print(json.dumps(case, separators=(",", ":")))


if __name__ == "__main__":
    main(*sys.argv[1:])
