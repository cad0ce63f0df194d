"""Builds the Pallas call that a case describes. Each family is a function of the case's fields.

An *index* has an entry for each dimension: `[start]` drops it, and `[start, size]` or
`[start, size, stride]` slices it. A start or a size is a number, or one of `DYNAMIC` followed by a
number. `n` there is read from SMEM, where it is 0 for a start and 1 for a size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Shape = Sequence[int]
Index = Sequence[Sequence[Any]]
Function = Callable[..., Any]

DYNAMIC: dict[str, Function] = {
    "n+": lambda n, k: n + k,
    "n*": lambda n, k: n * k,
    "n<<": lambda n, k: n << k,
    "n*128+": lambda n, k: n * 128 + k,
    "n/2*": lambda n, k: n // 2 * k,
    "multiple_of ": lambda n, k: pl.multiple_of(n * (k + 1) - n, k),
}
UNARY: dict[str, Function] = {
    **{name: getattr(jnp, name) for name in ("negative", "abs", "sign", "invert", "floor", "ceil")},
    **{name: getattr(lax, name) for name in ("exp", "exp2", "log", "log1p", "tanh", "logistic")},
    **{name: getattr(lax, name) for name in ("sqrt", "rsqrt", "sin", "cos", "tan", "erf", "clz")},
    "round": jnp.round,
    "population_count": lax.population_count,
    "copy": lambda x: x,
    "fill": jnp.ones_like,
}
BINARY: dict[str, Function] = {
    **{name: getattr(lax, name) for name in ("add", "sub", "mul", "div", "rem", "max", "min")},
    **{name: getattr(lax, name) for name in ("pow", "eq", "ne", "lt", "ge", "shift_left")},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "shift_right": lax.shift_right_arithmetic,
    "shift_right_logical": lax.shift_right_logical,
}
REARRANGE: dict[str, Function] = {
    "transpose": jnp.transpose,
    "reshape": jnp.reshape,
    "broadcast": jnp.broadcast_to,
    "roll": lambda x, axis: pltpu.roll(x, 1, axis),
    "concatenate": lambda x, axis: jnp.concatenate([x, x], axis),
    "iota": lambda x, axis: lax.broadcasted_iota(x.dtype, x.shape, axis),
    "bitcast": lambda x, dtype: pltpu.bitcast(x, jnp.dtype(dtype)),
    **{name: getattr(jnp, name) for name in ("max", "min", "argmax", "argmin", "any", "all")},
    "sum": lambda x, axis: lax.reduce_sum(x, range(x.ndim) if axis is None else [axis]),
}
SPACES: dict[str, Any] = {"vmem": pltpu.VMEM, "smem": pltpu.SMEM, "hbm": pl.ANY}


class Call(NamedTuple):
    function: Function
    inputs: list[jax.ShapeDtypeStruct]


def array(shape: Shape, dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))


def whole(space: str) -> pl.BlockSpec:
    return pl.BlockSpec(memory_space=SPACES[space])


def number(spelling: int | str, n: Any) -> Any:
    if isinstance(spelling, int):
        return spelling
    form = spelling.rstrip("0123456789")
    return DYNAMIC[form](n, int(spelling[len(form) :]))


def indexer(index: Index, n: Any) -> tuple[Any, ...]:
    def entry(start: Any, size: Any = None, stride: int = 1) -> Any:
        start = number(start, n)
        return start if size is None else pl.ds(start, number(size, n + 1), stride)

    return tuple(entry(*dimension) for dimension in index)


def viewed(ref: Any, views: Sequence[Sequence[Any]], n: Any) -> Any:
    """Applies `["at", index]`, `["reshape", shape]` and `["bitcast", dtype]` in turn."""
    for name, argument in views:
        if name == "at":
            ref = ref.at[indexer(argument, n)]
        elif name == "reshape":
            ref = ref.reshape(*argument)
        else:
            ref = ref.bitcast(jnp.dtype(argument))
    return ref


def with_zero(call: Function, inputs: list[jax.ShapeDtypeStruct]) -> Call:
    return Call(call, [array([1], "int32"), *inputs])


def access(
    shape: Shape, dtype: str, views: Any, index: Index, store: bool, scratch: bool = False
) -> Call:
    """A load from, or a store to, a view of a window or of scratch."""
    big = array(shape, dtype)
    types = [dtype, *(argument for name, argument in views if name == "bitcast")]
    small = array([entry[1] for entry in index if len(entry) > 1], types[-1])

    def kernel(n_ref: Any, x_ref: Any, o_ref: Any, *scratch_refs: Any) -> None:
        n = n_ref[0]
        ref = scratch_refs[0] if scratch else o_ref if store else x_ref
        if store:
            viewed(ref, views, n)[indexer(index, n)] = x_ref[...]
            if scratch:
                o_ref[...] = ref[...]
        else:
            if scratch:
                ref[...] = x_ref[...]
            o_ref[...] = viewed(ref, views, n)[indexer(index, n)]

    call = pl.pallas_call(
        kernel,
        big if store else small,
        in_specs=[whole("smem"), whole("vmem")],
        scratch_shapes=[pltpu.VMEM(big.shape, big.dtype)] * scratch,
    )
    return with_zero(call, [small if store else big])


def dma(dtype: str, source: dict[str, Any], target: dict[str, Any]) -> Call:
    """One copy. Each end has a `space`, a `shape` and `views`, and is scratch unless in HBM."""
    ends = (source, target)

    def kernel(n_ref: Any, x_ref: Any, o_ref: Any, semaphore: Any, *scratch_refs: Any) -> None:
        n, scratch = n_ref[0], iter(scratch_refs)
        refs = [
            viewed(operand if end["space"] == "hbm" else next(scratch), end["views"], n)
            for operand, end in zip((x_ref, o_ref), ends, strict=True)
        ]
        pltpu.async_copy(refs[0], refs[1], semaphore).wait()

    on_chip = [end for end in ends if end["space"] != "hbm"]
    buffers = [SPACES[end["space"]](tuple(end["shape"]), jnp.dtype(dtype)) for end in on_chip]
    call = pl.pallas_call(
        kernel,
        array(target["shape"], dtype),
        in_specs=[whole("smem"), whole("hbm")],
        out_specs=whole("hbm"),
        scratch_shapes=[pltpu.SemaphoreType.DMA, *buffers],
    )
    return with_zero(call, [array(source["shape"], dtype)])


def block(shape: Shape, dtype: str, block_shape: Sequence[int | None], space: str = "vmem") -> Call:
    """Copies the blocks along an array's diagonal, or in SMEM their first elements."""
    counts = [pl.cdiv(n, size or 1) for n, size in zip(shape, block_shape, strict=True)]
    index_map = lambda i: tuple(i % count for count in counts)
    spec = pl.BlockSpec(tuple(block_shape), index_map, memory_space=SPACES[space])

    def kernel(x_ref: Any, o_ref: Any) -> None:
        index = (0,) * len(x_ref.shape) if space == "smem" else ...
        o_ref[index] = x_ref[index]

    x = array(shape, dtype)
    return Call(pl.pallas_call(kernel, x, grid=(2,), in_specs=[spec], out_specs=spec), [x])


def of_values(function: Function, *inputs: jax.ShapeDtypeStruct) -> Call:
    """Applies `function` to whole windows, or to scalars in SMEM if the inputs have no shape."""
    result = jax.eval_shape(function, *inputs)
    is_scalar = lambda x: not x.shape
    spec = lambda x: whole("smem" if is_scalar(x) else "vmem")
    stored = lambda x: array(x.shape or [1], x.dtype)
    index = lambda x: 0 if is_scalar(x) else ...

    def kernel(*refs: Any) -> None:
        values = [ref[index(x)] for ref, x in zip(refs[:-1], inputs, strict=True)]
        refs[-1][index(result)] = function(*values)

    specs = [spec(x) for x in inputs]
    call = pl.pallas_call(kernel, stored(result), in_specs=specs, out_specs=spec(result))
    return Call(call, [stored(x) for x in inputs])


def elementwise(op: str, shape: Shape, dtype: str) -> Call:
    x = array(shape, dtype)
    if op == "select":
        return of_values(lambda c, x, y: jnp.where(c > 0, x, y), array(shape, "int32"), x, x)
    if op == "splat":
        return of_values(lambda n: jnp.full(shape, n), array([], dtype))
    return of_values(UNARY[op], x) if op in UNARY else of_values(BINARY[op], x, x)


def convert(shape: Shape, dtype: str, to: str) -> Call:
    return of_values(lambda x: x.astype(to), array(shape, dtype))


def rearrange(op: str, shape: Shape, dtype: str, argument: Any) -> Call:
    """A reduction, or an operation that moves elements."""
    return of_values(lambda x: REARRANGE[op](x, argument), array(shape, dtype))


def matmul(
    sizes: Shape,
    dtypes: Sequence[str],
    contracted: Shape = (1, 0),
    precision: str | None = None,
) -> Call:
    """`sizes` are m, k and n. `dtypes` are those of the operands and of the result."""
    m, k, n = sizes
    lhs = array((m, k) if contracted[0] else (k, m), dtypes[0])
    rhs = array((n, k) if contracted[1] else (k, n), dtypes[1])
    numbers = (([contracted[0]], [contracted[1]]), ([], []))
    product = lambda x, y: lax.dot_general(x, y, numbers, precision, jnp.dtype(dtypes[2]))
    return of_values(product, lhs, rhs)


def capacity(
    buffers: Sequence[Sequence[Any]], limit: int | None = None, uses: Sequence[str] = ("load",)
) -> Call:
    """Each buffer is `[role, space, shape, dtype]`. A corner of it gets each of `uses` in turn.

    The roles are `prefetch`, `window` (a block of twice as large an array), `scratch` and `scoped`.
    """
    having = lambda role: [buffer[1:] for buffer in buffers if buffer[0] == role]

    def declare(space: str, shape: Shape, dtype: str) -> Any:
        if space == "semaphore":
            return getattr(pltpu.SemaphoreType, dtype)(tuple(shape))
        return SPACES[space](tuple(shape), jnp.dtype(dtype))

    def use(refs: Sequence[Any], roles: Sequence[str], n: Any, o_ref: Any) -> None:
        described = [(role, *buffer) for role in roles for buffer in having(role)]
        for ref, (role, space, shape, _) in zip(refs, described, strict=True):
            if space == "semaphore":
                pl.semaphore_signal(ref.at[n])
                pl.semaphore_wait(ref.at[n])
                continue
            extent = [slice(min(a, b)) for a, b in zip(shape[::-1], (128, 32, 1), strict=False)]
            index = (n,) * len(shape) if space == "smem" else tuple(extent[::-1])
            for name in uses:
                if name == "load":
                    value = ref[index] if space == "smem" else ref[index].astype("float32").sum()
                    o_ref[...] += value.astype(jnp.int32)
                elif role in ("scratch", "scoped"):
                    value = jnp.full(ref[index].shape, n).astype(ref.dtype)
                    pl.when(name == "store" or n == 0)(partial(ref.__setitem__, index, value))

    def kernel(n_ref: Any, *refs: Any) -> None:
        operands = len(having("prefetch")) + len(having("window"))
        n, o_ref = n_ref[0], refs[operands]
        o_ref[...] = jnp.zeros_like(o_ref)
        use(refs[:operands] + refs[operands + 1 :], ("prefetch", "window", "scratch"), n, o_ref)
        if scoped := [declare(*buffer) for buffer in having("scoped")]:
            pl.run_scoped(lambda *refs: use(refs, ("scoped",), n, o_ref), *scoped)

    def window(space: str, shape: Shape, _: str) -> pl.BlockSpec:
        index_map = lambda i, *_: (i,) + (0,) * (len(shape) - 1)
        return pl.BlockSpec(tuple(shape), index_map, memory_space=SPACES[space])

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1 + len(having("prefetch")),
        grid=(2,),
        in_specs=[window(*buffer) for buffer in having("window")],
        scratch_shapes=[declare(*buffer) for buffer in having("scratch")],
    )
    params = pltpu.CompilerParams(vmem_limit_bytes=limit)
    out = array((8, 128), "int32")
    call = pl.pallas_call(kernel, out, grid_spec=grid_spec, compiler_params=params)
    inputs = [array(shape, dtype) for _, shape, dtype in having("prefetch")]
    inputs += [array([2 * shape[0], *shape[1:]], dtype) for _, shape, dtype in having("window")]
    return with_zero(call, inputs)


FAMILIES: dict[str, Callable[..., Call]] = {
    family.__name__: family
    for family in (access, dma, block, elementwise, convert, rearrange, matmul, capacity)
}


def build(kernel: dict[str, Any]) -> Call:
    fields = dict(kernel)
    return FAMILIES[fields.pop("family")](**fields)
