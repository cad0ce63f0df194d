"""Single MLIR operations and pieces of inline PTX, on one element a thread."""

import functools

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, memref

from .inputs import BF16, F16, F32, far_and_wide

SIZE = 8192


def per_thread(operations, dtype):
    """Each operation takes four operands, and gives a row of the result."""

    def body(_, source, out, _scratch):
        block = arith.muli(gpu.block_id(gpu.Dimension.x), mgpu.c(128, ir.IndexType.get()))
        at = arith.addi(block, gpu.thread_id(gpu.Dimension.x))
        index = functools.partial(mgpu.c, ty=at.type)
        for row, operation in enumerate(operations):
            operands = [memref.load(source, [index(row), index(i), at]) for i in range(4)]
            memref.store(operation(*operands), out, [index(row), at])

    source = np.stack([far_and_wide(dtype, SIZE)] * len(operations))
    types = [jax.ShapeDtypeStruct(s, dtype) for s in (source.shape, (len(operations), SIZE))]
    with mlir.make_ir_context() as context, ir.Location.unknown():
        mgpu.dialect.register_dialect(context)
        return mgpu.as_gpu_kernel(body, (SIZE // 128, 1, 1), (128, 1, 1), *types, ())(source)


def routine(name, arity, flag):
    operation = getattr(math, name, None) or getattr(arith, name)
    return lambda *xs: operation(*xs[:arity], fastmath=getattr(arith.FastMathFlags, flag))


def of_constants(name, *constants):
    operation = getattr(math, name, None) or getattr(arith, name)
    return lambda x, *_: operation(*(x if c is None else mgpu.c(c, x.type) for c in constants))


def assembly(text):
    """$0 is the result, $1 to $4 are the operands, and t, u and v are free."""

    def operation(*xs):
        word, code = ir.IntegerType.get_signless(32), f"{{ .reg .b32 t, u, v; {text}; }}"
        words = [arith.bitcast(word, x) for x in xs]
        result = llvm.inline_asm(word, words, code, "=&r,r,r,r,r")
        return arith.bitcast(xs[0].type, result)

    return operation


UNARY = "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh erf rsqrt sqrt"
EXACT = "round roundeven floor ceil trunc absf negf"
BINARY = "atan2 powf divf copysign maximumf minimumf maxnumf minnumf addf subf mulf"
ARITIES = dict.fromkeys(f"{UNARY} {EXACT}".split(), 1) | dict.fromkeys(BINARY.split(), 2)
ROUTINES = {name: routine(name, arity, "none") for name, arity in (ARITIES | {"fma": 3}).items()}
APPROXIMATE = {
    f"{name} afn": routine(name, ARITIES[name], "afn") for name in f"{UNARY} powf divf".split()
}
CONSTANTS = {
    f"{name} of {c}": of_constants(name, c)
    for name in ["exp", "exp2", "log", "log2", "sin", "cos", "rsqrt", "sqrt"]
    for c in (0.7, 33.0)
}
CONSTANTS |= {f"powf to {c}": of_constants("powf", None, c) for c in (2.0, 3.0, 128.0, 0.5)}
CONSTANTS |= {f"divf of {c}": of_constants("divf", c, None) for c in (1.0, -1.0, 2.0, 3.0)}
CONSTANTS |= {"divf of both": of_constants("divf", 5.0, 33.0)}

UNIT = ["ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh"]
PTX = [
    *(f"{name}.approx.f32 $0, 0f42040000" for name in UNIT),
    *(f"{name}.approx.f32 t, $1; add.f32 $0, t, $2" for name in UNIT),
    *(
        f"div.{kind}.f32 {rest}"
        for kind in ["full", "approx", "full.ftz", "approx.ftz"]
        for rest in ["$0, $1, 0f42040000", "$0, $1, 0f7F000001", "t, $1, $2; add.f32 $0, t, $3"]
    ),
    "div.full.f32 t, $1, $2; add.rn.f32 $0, t, $3",
    "mul.f32 t, $1, $2; add.f32 $0, t, $3",
    "mul.f32 t, $1, $2; sub.f32 $0, $3, t",
    "mul.rn.f32 t, $1, $2; add.f32 $0, t, $3",
    "mul.f32 t, $1, $2; add.rn.f32 $0, t, $3",
    "mul.ftz.f32 t, $1, $2; add.f32 $0, t, $3",
    "mul.f32 t, $1, $2; add.sat.f32 $0, t, $3",
    "mul.f32 t, $1, $2; neg.f32 u, t; add.f32 $0, u, $3",
    "mul.f32 t, $1, $2; mul.f32 u, $3, $4; add.f32 $0, t, u",
    "mul.f32 t, $1, $2; mul.f32 u, $3, $4; add.f32 $0, u, t",
    "mul.f32 t, $1, $2; mul.f32 u, $3, $4; sub.f32 $0, u, t",
    "mul.f32 t, $1, $2; add.f32 u, t, $3; mul.f32 $0, u, t",
    "mul.f32 t, $1, $2; add.f32 u, t, $3; add.f32 v, t, $4; mul.f32 $0, u, v",
    "mul.f16x2 t, $1, $2; add.f16x2 $0, t, $3",
    "mul.bf16x2 t, $1, $2; add.bf16x2 $0, t, $3",
    *(
        f"{name}.{mode}.f32 $0, $1, $2" + ", $3" * (name == "fma")
        for mode in ["rz", "rm", "rp", "rn.ftz"]
        for name in ["add", "sub", "mul", "fma"]
    ),
]
SIXTEEN_BITS = ["exp", "exp2", "log", "sin", "tanh", "erf", "rsqrt", "sqrt", "divf", "round"]

SUITES = {
    f"operations {dtype}": (functools.partial(per_thread, dtype=dtype), cases)
    for dtype, cases in [
        (F32, ROUTINES | APPROXIMATE | CONSTANTS | {text: assembly(text) for text in PTX}),
        (F16, {name: ROUTINES[name] for name in [*SIXTEEN_BITS, "copysign"]}),
        (BF16, {name: ROUTINES[name] for name in SIXTEEN_BITS}),
    ]
}
