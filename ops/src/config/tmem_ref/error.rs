//! The rules of TMEM references. The messages that JAX has are its own.

use super::{Sizes, TmemLayout};
use crate::config::rule_table::rule_table;
use tilesim_isa::number::Dtype;

const NO_VIEWS: &str = "A TMEM address is a lane and a column, with no strides, and each warp \
    reaches only its own 32 lanes. No instruction can read it in another order.";
const ASYNCHRONOUS: &str = "tcgen05.ld and tcgen05.st finish only at a later wait, which plain \
    indexing has no way to express.";
const ONE_ALLOCATION: &str = "A kernel's references share one tcgen05.alloc, and all its tcgen05 \
    instructions must name the same number of blocks.";
const BOUNDS: &str = "The columns past a reference's end belong to the next one.";
const WHOLE_TILES: &str = "A slice is only a new column address, so it must hold whole tiles of \
    the layout: whole cells with 128 rows, and the whole reference with 64.";

rule_table! {
    /// A rule that a TMEM reference breaks.
    TmemRefError;

    Target { target: &'static str } => "tmem-target", ValueError,
        "{target} has no tensor memory (TMEM). It needs a Blackwell GPU for data centres, such as b200.",
        "Tensor memory came with Blackwell's tensor core.";
    ElementWidth { dtype: Dtype } => "tmem-element-width", ValueError,
        "TMEM cannot hold {dtype}: the width of its elements must divide 32 bits, and only numbers are packed.",
        "A TMEM cell has 32 bits, and no element spans two cells.";
    PackingUnstated => "tmem-packing-unstated", ValueError,
        "dtypes narrower than 32-bit require either the packed argument or an explicit TMEM layout",
        "Narrow elements share a 32-bit cell in an MMA's lhs, but have one each in an accumulator. \
         JAX cannot tell which is meant.";
    Rank { shape: Sizes<Vec<u64>> } => "tmem-rank", ValueError,
        "TMEM can only represent 2D shapes, got {shape}",
        "TMEM is a grid of 128 lanes by 512 columns.";
    Size { columns: u64 } => "tmem-size", ValueError,
        "A TMEM reference must have between 1 and 2^28 columns, but got {columns}.",
        "An empty reference has no address, and one this large fits on no chip.";
    Packing { packing: u64 } => "tmem-packing", ValueError,
        "Packing must be <= 8 and a power of 2, got: {packing}",
        "JAX packs at most 8 elements into a cell. With 64 rows, each half of a row must also fill \
         a cell.";
    PartialCell { shape: Sizes } => "tmem-partial-cell", ValueError,
        "Minor dimension of shape must be divisible by packing, got: {shape}",
        "A packed row must fill whole 32-bit cells.";
    Rows { shape: Sizes, rows: u64 } => "tmem-rows", ValueError,
        "Unsupported shape: {shape}. TMEM references must have either 128 or 64 rows, but got \
         {rows}.",
        "A reference spans all 128 lanes, with one lane for each row or for each half of a row.";
    FoldedColumns { columns: u64 } => "tmem-folded-columns", ValueError,
        "Columns must be a multiple of 16, got: {columns}",
        "With 64 rows, each row is split over two lanes, and each half is moved 8 columns at a \
         time.";
    PartialTile { shape: Sizes, tile: Sizes } => "tmem-partial-tile", ValueError,
        "{shape} is not divisible into tiles of shape {tile}",
        "A reference holds whole tiles of its layout. Scales come four to a cell, and sparse \
         metadata sixteen.";
    AliasCollective => "tmem-alias-collective", ValueError,
        "Some aliased TMEM references are collective and some are not.", ONE_ALLOCATION;
    Batch { shape: Sizes<Vec<u64>> } => "tmem-batch", ValueError,
        "A view or a load takes one 2D matrix of TMEM, but the reference has shape {shape}.",
        "Leading dimensions make a batch of matrices, and an instruction reaches one at a time.";
    SliceOutside { start: u64, columns: u64 } => "tmem-slice-outside", ValueError,
        "Out of bound slice: start={start}, dim={columns}.", BOUNDS;
    SliceOverhangs { start: u64, size: u64, columns: u64 } => "tmem-slice-overhangs", ValueError,
        "Out of bound slice: start={start}, size={size}, stride=1, dim={columns}.", BOUNDS;
    TransposedView => "tmem-transpose-view", ValueError,
        "Can't transpose a TMEM reference.", NO_VIEWS;
    MixedCollective => "tmem-mixed-collective", ValueError,
        "Can't mix collective and non-collective TMEM allocations within the same kernel.",
        ONE_ALLOCATION;
    Capacity { columns: u64 } => "tmem-capacity", ValueError,
        "After rounding up, got {columns} columns, exceeding the limit of 512",
        "A multiprocessor has 512 columns of TMEM, which are allocated in powers of two.";
    PlainLoad => "tmem-plain-load", RuntimeError,
        "Loads from TMEM are asynchronous operations and cannot be performed using the usual \
         syntax. Please use plgpu.async_load_tmem instead.", ASYNCHRONOUS;
    PlainStore => "tmem-plain-store", RuntimeError,
        "Stores to TMEM are asynchronous operations and cannot be performed using the usual \
         syntax. Please use plgpu.async_store_tmem instead.", ASYNCHRONOUS;
    PlainStoreInWarpgroup => "tmem-plain-store-warpgroup", ValueError,
        "A TMEM reference cannot be assigned to. Use plgpu.async_store_tmem.", ASYNCHRONOUS;
    AliasRows => "tmem-alias-rows", ValueError,
        "TMEM aliasing only supported for Refs with the same first dimension, got 128 != 64.",
        "A union is allocated with 128 rows, and lane semantics cannot view it with another number.";
    SliceLayout => "tmem-slice-layout", ValueError,
        "Failed to infer a possible set of layouts. This should only happen if user-provided \
         layout casts are unsatisfiable. To dump the constraint system for debugging, use \
         `MOSAIC_GPU_DUMP_CONSTRAINT_SYSTEM=1`.", WHOLE_TILES;
    SliceStart => "tmem-slice-start", NotImplementedError,
        "Slicing along columns is not supported when the column index is not known to be a \
         multiple of the base tile shape", WHOLE_TILES;
    TransposedLoad => "tmem-transposed-load", NotImplementedError,
        "Unimplemented transforms for TMEM refs. \
         transforms=[TransposeTransform(permutation=(1, 0))]", NO_VIEWS;
    ReshapedLoad { shape: Sizes } => "tmem-reshaped-load", NotImplementedError,
        "Unimplemented transforms for TMEM refs. transforms=[ReshapeTransform(shape={shape})]",
        NO_VIEWS;
    UnpackedLoad { layout: TmemLayout } => "tmem-unpacked-load", ValueError,
        "TMEM layout {layout} is not supported",
        "tcgen05.ld can gather 16-bit halves from neighbouring cells, but nothing narrower.";
    LoadColumns { shape: Sizes } => "tmem-load-columns", ValueError,
        "Tiling ((128, 8), (32, 8), (8, 8), (2,)) does not apply to shape {shape}",
        "The default register layout of a load takes 8 columns at a time.";
}
