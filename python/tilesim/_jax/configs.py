"""Writes the kernel that a config stands for, as `docs/reference/configs.md` describes it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import gpu

Config = Mapping[str, Any]
"""With every field that the Rust side serialises."""
Program = tuple[Callable[..., Any], Sequence[jax.ShapeDtypeStruct]]


def _like(shape: Sequence[int], dtype: str) -> Any:
    return jax.ShapeDtypeStruct(tuple(shape), jnp.dtype(dtype))


def _bits(dtype: str) -> int:
    return int(jax.dtypes.itemsize_bits(jnp.dtype(dtype)))


def _mosaic(body: Callable[..., None], out: Any, scratch: Any = (), blocks: int = 1) -> Program:
    context, shape = mlir.make_ir_context(), (blocks, 1, 1)
    mgpu.dialect.register_dialect(context)
    with context, ir.Location.unknown():
        return mgpu.as_gpu_kernel(body, shape, (128, 1, 1), (), out, scratch, cluster=shape), ()


def _pallas(c: Config, body: Callable[..., None], scratch: list[Any], is_pair: bool) -> Program:
    semantics = plgpu.LoweringSemantics[c["lowering_semantics"].capitalize()]
    cluster: dict[str, Any] = {"cluster": (2,), "cluster_names": ("pair",)} if is_pair else {}
    kernel = plgpu.kernel(
        lambda _, *references: body(*references),
        out_type=_like([128], "float32"),
        scratch_types=scratch,
        compiler_params=plgpu.CompilerParams(lowering_semantics=semantics),
        **cluster,
    )
    return kernel, ()


def async_copy(c: Config) -> Program:
    lengths, tiling, order = c["slice_shape"], c.get("tiling") or [], c.get("transpose")
    starts = c.get("slice_start") or [0] * len(lengths)
    shape = [length for length in lengths if length is not None]
    for from_end, tile in enumerate(reversed(tiling[-len(shape) :] if shape else []), 1):
        shape[-from_end] = -(-shape[-from_end] // tile)
    shape += tiling
    transforms: list[Any] = [mgpu.TileTransform(tuple(tiling))] if tiling else []
    if order:
        shape = [shape[axis] for axis in order]
        transforms.append(mgpu.TransposeTransform(tuple(order)))

    def body(ctx: Any, array: Any, scratch: Any) -> None:
        loads = c["direction"] == "gmem_to_smem"
        pairs = zip(starts, lengths, strict=True)
        ctx.async_copy(
            src_ref=array if loads else scratch[0],
            dst_ref=scratch[0] if loads else array,
            barrier=scratch[1] if loads else None,
            gmem_slice=tuple(at if n is None else mgpu.ds(at, n) for at, n in pairs),
            gmem_transform=tuple(transforms),
            swizzle=c.get("swizzle"),
            collective=gpu.Dimension.x if c["collective_size"] > 1 else None,
            reduction_op=c.get("reduction_op"),
        )

    scratch = _like(c.get("smem_shape") or shape, c["dtype"]), mgpu.Barrier(arrival_count=1)
    return _mosaic(body, _like(c["gmem_shape"], c["dtype"]), scratch, c["collective_size"])


def splat_store(c: Config) -> Program:
    out = _like(c["shape"], c["dtype"])

    def body(_: Any, array: Any, __: Any) -> None:
        value = mgpu.c(1, utils.dtype_to_ir_type(out.dtype))
        is_signed = utils.is_signed(out.dtype)
        mgpu.FragmentedArray.splat(value, out.shape, is_signed=is_signed).store_untiled(array)

    return _mosaic(body, out)


def block_spec(c: Config) -> Program:
    block = tuple(c["block_shape"]) if "block_shape" in c else None
    pairs = zip(c["array_shape"], c["array_shape"] if block is None else block, strict=False)
    spaces = {"vmem": pltpu.VMEM, "smem": pltpu.SMEM, "hbm": pltpu.HBM, "any": pl.ANY}
    spec = pl.BlockSpec(
        block,
        lambda *step: step if c["index_map"] == "grid" else (0,) * len(step),
        memory_space=spaces.get(c.get("memory_space", "")),
    )
    grid = tuple(-(-extent // (size or 1)) for extent, size in pairs)
    call = pl.pallas_call(lambda *_: None, _like([8, 128], "float32"), grid=grid, in_specs=[spec])
    return call, [_like(c["array_shape"], c["dtype"])]


def _shared(c: Config, side: str, shape: tuple[int, int]) -> Any:
    dtype, swizzle = c[f"{side}_dtype"], c[f"{side}_swizzle"]
    transforms: tuple[Any, ...] = ()
    if swizzle is not None:
        tile = c[f"{side}_tiling"] or (8, 8 * swizzle // _bits(dtype))
        transforms = plgpu.TilingTransform(tuple(tile)), plgpu.SwizzleTransform(swizzle)
    return plgpu.SMEM(_stored(c, side, shape), jnp.dtype(dtype), transforms=transforms)


def _stored(c: Config, side: str, shape: tuple[int, int]) -> tuple[int, ...]:
    return shape[::-1] if c[f"{side}_transpose"] else shape


def _seen(c: Config, side: str, reference: Any) -> Any:
    return reference.transpose((1, 0)) if c[f"{side}_transpose"] else reference


def _lhs(c: Config, shape: tuple[int, int], is_pair: bool) -> Any:
    if c["lhs_memory_space"] == "tmem":
        stored, dtype = _stored(c, "lhs", shape), jnp.dtype(c["lhs_dtype"])
        return plgpu.TMEM(stored, dtype, packed=c.get("lhs_packed", True), collective=is_pair)
    return _shared(c, "lhs", shape) if c["lhs_memory_space"] == "smem" else None


def _lhs_value(c: Config, reference: Any) -> Any:
    if reference is not None:
        return _seen(c, "lhs", reference)
    layout = plgpu.Layout.WGMMA_8BIT if _bits(c["lhs_dtype"]) == 8 else plgpu.Layout.WGMMA
    shape = c["m"], c["k"] >> c.get("sparse", False)
    return plgpu.layout_cast(jnp.zeros(shape, c["lhs_dtype"]), layout)


def wgmma(c: Config) -> Program:
    def body(lhs: Any, rhs: Any) -> None:
        shape = tuple(c["acc_shape"] or (c["m"], c["n"]))
        pl.run_scoped(
            lambda acc: plgpu.wgmma(acc, _lhs_value(c, lhs), _seen(c, "rhs", rhs)),
            plgpu.ACC(shape, jnp.dtype(c["acc_dtype"])),
        )

    scratch = [_lhs(c, (c["m"], c["k"]), False), _shared(c, "rhs", (c["rhs_k"] or c["k"], c["n"]))]
    return _pallas(c, body, scratch, False)


def tcgen05_mma(c: Config) -> Program:
    m, n, k, is_pair, layouts = c["m"], c["n"], c["k"], c["collective"], plgpu.TMEMLayout

    def tensor(shape: Sequence[int], dtype: str, **options: Any) -> Any:
        return plgpu.TMEM(tuple(shape), jnp.dtype(dtype), collective=is_pair, **options)

    shape = tuple(c["acc_shape"] or (m, n))
    if c["acc_memory_space"] == "tmem":
        acc = tensor(shape, c["acc_dtype"], packed=False)
    else:
        acc = plgpu.SMEM(shape, jnp.dtype(c["acc_dtype"]))
    scratch = [acc, _lhs(c, (m, k >> c["sparse"]), is_pair)]
    scratch += [_shared(c, "rhs", (c["rhs_k"] or k, n >> is_pair)), None, None, None]
    if dtype := c["scale_dtype"]:
        count, is_halved = k // c["scale_block"], is_pair and m == 64
        layout = layouts.SCALES_M64_COLLECTIVE_LAYOUT if is_halved else layouts.SCALES_LAYOUT
        scratch[3] = tensor((128, count), dtype, layout=layouts.SCALES_LAYOUT)
        scratch[4] = tensor((n + -n % (128 << is_halved), count), dtype, layout=layout)
    if c["sparse"]:
        places = k // (4 if _bits(c["lhs_dtype"]) == 4 else 2)
        scratch[5] = tensor((128, places), "uint2", layout=layouts.SPARSE_METADATA_LAYOUT)

    def body(acc: Any, lhs: Any, rhs: Any, lhs_scale: Any, rhs_scale: Any, metadata: Any) -> None:
        plgpu.tcgen05_mma(
            acc,
            _lhs_value(c, lhs),
            _seen(c, "rhs", rhs),
            a_scale=None if lhs_scale is None else _seen(c, "scale", lhs_scale),
            b_scale=rhs_scale,
            a_sparse_metadata=metadata,
            collective_axis="pair" if is_pair else None,
        )

    return _pallas(c, body, scratch, is_pair)


def tmem_ref(c: Config) -> Program:
    shape, dtype = tuple(c["shape"]), jnp.dtype(c["dtype"])
    scratch: list[Any] = [plgpu.TMEM(shape, dtype, packed=c["packed"], collective=c["collective"])]
    if (other := c["other_shape"]) is not None:
        scratch.append(plgpu.TMEM(tuple(other), jnp.float32, collective=c["other_collective"]))

    def body(first: Any, *_: Any) -> None:
        reference = first[0] if c["aliased"] else first
        if c["column_slice"]:
            reference = reference.at[:, pl.ds(*c["column_slice"])]
        elif c["sliced"]:
            reference = reference.at[:, : shape[-1]]
        if c["view"] == "transpose_ref":
            reference = getattr(plgpu, c["view"])(reference, (1, 0))
        elif c["view"] == "transpose":
            reference = reference.transpose((1, 0))
        elif c["view"] == "reshape":
            rows, *rest = reference.shape
            reference = reference.reshape((rows // 2, 2 * math.prod(rest)))
        if c["access"] == "async_load":
            plgpu.async_load_tmem(reference)
        elif c["access"] == "load":
            # JAX would drop a load that nothing uses.
            value = reference[...]
            keep = lambda buffer: buffer.__setitem__(..., value)
            pl.run_scoped(keep, plgpu.SMEM(value.shape, dtype))
        elif c["access"] == "store":
            reference[...] = jnp.zeros(reference.shape, dtype)

    scratch = [plgpu.RefUnion(*scratch)] if c["aliased"] else scratch
    return _pallas(c, body, scratch, c["collective"] or c["other_collective"])


KERNELS: Mapping[str, Callable[[Config], Program]] = {
    write.__name__: write
    for write in (async_copy, block_spec, splat_store, tcgen05_mma, tmem_ref, wgmma)
}
