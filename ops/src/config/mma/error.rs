//! The rules of `wgmma` and `tcgen05_mma`. The messages that JAX has are its own.

use super::element::{Accumulators, Element, Elements};
use crate::config::rule_table::rule_table;
use crate::config::tmem_ref::{Sizes, TmemLayout, TmemRefError};
use tilesim_isa::number::Dtype;

const SHAPES: &str = "An m x k matrix times a k x n matrix is added to an m x n accumulator.";
const CORE_TILE: &str = "A shared memory descriptor steps through tiles of 8 rows, each one \
    swizzle wide. It can describe no other layout.";
const SAME_SWIZZLE: &str = "JAX steps through k one swizzle's width at a time, in both operands \
    together.";
const SAME_TYPE: &str = "An instruction multiplies one kind of element. Only the two fp8 formats \
    are of the same kind.";
const ELEMENTS: &str = "JAX drives the tensor core with f16, bf16, fp8 and 8-bit integers, and \
    also with f32 on Hopper and fp4 on Blackwell.";
const ACCUMULATORS: &str = "The tensor core sums floats in f32 and integers in s32. Only f16 and \
    unscaled fp8 can also be summed in f16.";
const WGMMA_SHAPE: &str = "A wgmma instruction computes 64 rows, and from 8 to 256 columns in \
    steps of 8.";
const REGISTER_TILES: &str = "The four threads that share a row of the lhs each hold whole 32-bit \
    registers of it.";
const NO_TRANSPOSE: &str = "The tensor core reads TMEM with one row in each lane. Only an operand \
    in shared memory has a descriptor that can transpose it.";
const PACKED_LHS: &str = "The tensor core reads an lhs in TMEM as full 32-bit cells, so narrow \
    elements must be packed.";
const SCALES: &str = "Block scaling is defined for fp8 with one e8m0 scale for 32 elements, and for \
    fp4 with e8m0 for 16 or 32, or e4m3 for 16. Sparsity doubles the blocks.";
const WIDE: &str = "An instruction computes at most 256 columns, and JAX splits a wider MMA only \
    into two equal halves.";

rule_table! {
    /// A rule that a `wgmma` or a `tcgen05_mma` breaks.
    MmaError[Tmem(TmemRefError)];

    // Both operations.
    Size { name: &'static str, shape: Sizes } => "mma-size", ValueError,
        "The sizes of the {name} must be between 1 and 2^28, but got {shape}.",
        "An empty operand has nothing to multiply, and one this large fits on no chip.";
    Swizzle { swizzle: u32 } => "mma-swizzle", ValueError,
        "Swizzle {swizzle} is not supported. Only 32, 64 and 128 are accepted.",
        "Shared memory is swizzled in rows of 32, 64 or 128 bytes.";
    PartialTile { shape: Sizes, tile: Sizes } => "mma-partial-tile", AssertionError,
        "An operand stored with shape {shape} does not divide into tiles of {tile}.",
        "A tiled operand is stored as whole tiles. By default, they are 8 rows of one swizzle's \
         width.";
    TileWidth { swizzle: u32, width: u64, tiled: Sizes<[u64; 4]> } => "mma-tile-width", ValueError,
        "Swizzle {swizzle} requires the trailing dimension to be of size {width}, but got shape: \
         {tiled}",
        "A swizzle permutes the 16-byte pieces within a row, so a tile's row must be exactly as \
         wide.";
    SmemCapacity { bytes: u64, limit: u32 } => "mma-smem-capacity", ValueError,
        "Mosaic GPU kernel exceeds available shared memory: smem_bytes={bytes} > \
         max_smem_bytes={limit}",
        "A block has 227 KiB of shared memory, and each operand takes a multiple of 1 KiB.";
    BareRhs => "mma-bare-rhs", AssertionError,
        "Under lane semantics, the rhs must be declared with a tiling and a swizzle.", CORE_TILE;
    VerifierElement { element: Element } => "mma-verifier-element", VerificationError,
        "The tensor core cannot multiply elements of type {element}.", ELEMENTS;
    VerifierAccumulator { acc: Element } => "mma-verifier-accumulator", VerificationError,
        "The accumulator must be of type f32, f16 or i32, but got {acc}.", ACCUMULATORS;
    NoTiling { shape: Sizes, tile: Sizes } => "mma-no-tiling", ValueError,
        "No valid tiling found for SMEM reference. {shape} not divisible by candidate tiling {tile}",
        CORE_TILE;
    NoLayouts => "mma-no-layouts", ValueError,
        "Failed to infer a possible set of layouts. This should only happen if user-provided \
         layout casts are unsatisfiable. To dump the constraint system for debugging, use \
         `MOSAIC_GPU_DUMP_CONSTRAINT_SYSTEM=1`.",
        "Tiles must have 8 rows. The operands of a wgmma must also share a swizzle, and the rhs's \
         swizzle may span at most half of n in a 64-row tcgen05_mma on one block.";
    ElementType { element: Element } => "mma-element-type", NotImplementedError,
        "Unsupported element type: {element}", ELEMENTS;
    Depth { multiple: u64, k: u64 } => "mma-depth", ValueError,
        "K must be a multiple of {multiple}, got: {k}",
        "JAX steps through k in whole swizzle rows, and in whole cells of scales and of sparse \
         metadata.";
    InstructionSplitsTile { size: u64, width: u64 } => "mma-instruction-splits-tile", ValueError,
        "The M or N MMA instruction size was chosen to be {size}, which is not a multiple of the \
         tiling of the non-contracting dimension {width}",
        "Each instruction's descriptor starts at a tile, so an instruction cannot end within one.";

    // `wgmma`
    WgmmaTarget { target: &'static str } => "wgmma-target", ValueError,
        "{target} has no wgmma. It needs a Hopper GPU, such as h100.",
        "Only Hopper has wgmma. The data centre's Blackwell has tcgen05_mma, and the other GPUs only mma.sync.";
    WgmmaLhsSpace => "wgmma-lhs-space", ValueError,
        "The lhs of a wgmma must be in SMEM or in registers.", "Hopper has no tensor memory.";
    WgmmaShapes { lhs: Sizes, rhs: Sizes, acc: Sizes } => "wgmma-shapes", ValueError,
        "Incompatible shapes for matrix multiplication: lhs={lhs}, rhs=b.shape={rhs}, acc={acc}",
        SHAPES;
    WgmmaMixed { lhs: Dtype, rhs: Dtype } => "wgmma-mixed-types", ValueError,
        "Mixed input dtypes for matrix multiplication unsupported: lhs={lhs}, rhs={rhs}", SAME_TYPE;
    UnsignedAccumulator { acc: Dtype } => "wgmma-unsigned-accumulator", ValueError,
        "Invalid WGMMA accumulator dtype for s8/i8 WGMMA. Expected signed integer, but got {acc}.",
        ACCUMULATORS;
    AccumulatorTiles { m: u64, n: u64 } => "wgmma-accumulator-tiles", ValueError,
        "WGMMA requires m and n to be multiples of 64 and 8, got {m} and {n}", WGMMA_SHAPE;
    RegisterTiles { tiles: &'static str, shape: Sizes } => "wgmma-register-tiles", ValueError,
        "Tiling {tiles} does not apply to shape {shape}", REGISTER_TILES;
    WgmmaBareTranspose { side: &'static str } => "wgmma-bare-transpose", ValueError,
        "WGMMA {side} has unsupported transforms: [TransposeTransform(permutation=(1, 0))].",
        CORE_TILE;
    WgmmaBareLhs => "wgmma-bare-lhs", ValueError,
        "When WGMMA lhs is passed in as a ref, it must be transformed by swizzling and tiling \
         appropriately.", CORE_TILE;
    WgmmaLhsTile { tile: Sizes, expected: Sizes } => "wgmma-lhs-tile", NotImplementedError,
        "WGMMA lhs tiling does not fit swizzle. Got tiling={tile}, expected {expected}", CORE_TILE;
    WgmmaSwizzles => "wgmma-swizzles", NotImplementedError,
        "WGMMA rhs swizzle must match lhs swizzle", SAME_SWIZZLE;
    WgmmaRhsTile => "wgmma-rhs-tile", NotImplementedError,
        "WGMMA rhs tiling does not fit swizzle", CORE_TILE;
    VerifierRows { m: u64 } => "wgmma-verifier-rows", VerificationError,
        "The accumulator's rows must be a multiple of 64, but got {m}.", WGMMA_SHAPE;
    RegisterCast { tiles: &'static str, shape: Sizes } => "wgmma-register-cast", ValueError,
        "Cannot cast to layout TiledLayout(tiling=Tiling(tiles={tiles}), warp_dims=(-7,), \
         lane_dims=(-3, -2), vector_dim=-1): the layout is notcompatible with the operand shape \
         {shape} in the cast of the lhs to registers.", REGISTER_TILES;
    AccumulatorLayout { shape: Sizes } => "wgmma-accumulator-layout", ValueError,
        "Cannot assign layout TiledLayout(tiling=Tiling(tiles=((64, 8), (16, 8), (8, 8), (2,))), \
         warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1) to the accumulator of a wgmma op: the \
         layout is not compatible with the accumulator shape {shape}.", WGMMA_SHAPE;
    IntegersIntoFloats { acc: Element } => "wgmma-integers-into-floats", TypeError,
        "Products of integers need an accumulator of type i32, but got {acc}.", ACCUMULATORS;
    RegisterElement { element: Element } => "wgmma-register-element", ValueError,
        "Only f16, bf16, i8, f8e5m2, f8e4m3fn are supported for A in registers, got {element}",
        "JAX has register layouts only for an lhs of 8 or 16 bits that the tensor core multiplies.";
    RegisterSwizzle => "wgmma-register-swizzle", NotImplementedError,
        "swizzle=32 not supported for s8 lhs in registers",
        "JAX does not implement this pairing. A wider swizzle, or an lhs in SMEM, avoids it.";
    RegisterUnsigned => "wgmma-register-unsigned", NotImplementedError,
        "WGMMA with lhs of type u8", "JAX always tells the tensor core that integers are signed.";
    WgmmaAccumulator { element: Element, allowed: Accumulators, acc: Element }
        => "wgmma-accumulator", ValueError,
        "WGMMA with element type {element} only supports accumulators of type {allowed}, but got: \
         {acc}", ACCUMULATORS;
    WgmmaColumns { n: u64 } => "wgmma-columns", ValueError,
        "N must be a multiple of 8 and <= 256, got: {n}", WGMMA_SHAPE;
    TileRows { swizzle: u32, bits: u32, width: u64, rows: u64 } => "wgmma-tile-rows", ValueError,
        "Tiling should be (8, swizzle_elems) where swizzle_elems = 8 * swizzle // bitwidth(dtype) \
         (= 8 * {swizzle} // {bits} = {width}), but got ({rows}, {width})", CORE_TILE;
    LargeTiles { tiles: u64, stride: u64, tile: u64 } => "wgmma-large-tiles", ValueError,
        "MMA layout with large tiles that is K-fastest only supports multiple MN tiles when the \
         tiled MN dimension is a contiguous stack of tiles ({tiles}, {stride} != {tile})",
        "A descriptor has one stride between groups of 8 rows, which cannot step both within and \
         between larger tiles.";
    WgmmaTranspose => "wgmma-transpose", ValueError,
        "Only f16 WGMMA supports transposes",
        "Hopper transposes only 16-bit elements. Other operands must be contiguous along k: the \
         lhs as it is, and the rhs stored transposed.";

    // `tcgen05_mma`
    Tcgen05Target { target: &'static str } => "tcgen05-target", ValueError,
        "{target} has no tcgen05_mma. It needs a Blackwell GPU for data centres, such as b200.",
        "Only the data centre's Blackwell has tcgen05 instructions. Hopper has wgmma, and the other GPUs only mma.sync.";
    Tcgen05LhsSpace => "tcgen05-lhs-space", ValueError,
        "LHS must be a TMEM/SMEM Ref.",
        "One thread issues the MMA, and the tensor core cannot read the other threads' registers.";
    LhsRows { acc: Sizes, lhs: Sizes } => "tcgen05-lhs-rows", ValueError,
        "Accumulator and LHS have incompatible shapes. Expected LHS to have shape (m, k) and \
         accumulator to have shape (m, n). Accumulator: {acc}. LHS: {lhs}.", SHAPES;
    RhsColumns { expected: &'static str, acc: Sizes, rhs: Sizes }
        => "tcgen05-rhs-columns", ValueError,
        "Accumulator and RHS have incompatible shapes. Expected RHS to have shape (k, n) and \
         accumulator to have shape (m, {expected}. Accumulator: {acc}. RHS: {rhs}.", SHAPES;
    Contraction { lhs: Sizes, rhs: Sizes } => "tcgen05-contraction", ValueError,
        "LHS and RHS have incompatible shapes. LHS: {lhs}. RHS: {rhs}.", SHAPES;
    AccumulatorSpace => "tcgen05-accumulator-space", ValueError,
        "Accumulator must be a TMEM Ref.", "Blackwell's tensor core writes only to tensor memory.";
    TmemTranspose => "tcgen05-tmem-transpose", ValueError,
        "TMEM transpose not allowed.", NO_TRANSPOSE;
    Tcgen05BareTranspose { side: &'static str } => "tcgen05-bare-transpose", NotImplementedError,
        "Unsupported transforms for {side}: [TransposeTransform(permutation=(1, 0))].", CORE_TILE;
    Tcgen05LhsTile { tile: Sizes, expected: Sizes } => "tcgen05-lhs-tile", ValueError,
        "MMA lhs tiling does not fit swizzle. lhs_tiling={tile} expected={expected}", CORE_TILE;
    Tcgen05RhsTile { tile: Sizes, expected: Sizes } => "tcgen05-rhs-tile", ValueError,
        "MMA rhs tiling does not fit swizzle rhs_tiling={tile} expected={expected}", CORE_TILE;
    Tcgen05Swizzles { lhs: u32, rhs: u32 } => "tcgen05-swizzles", ValueError,
        "MMA rhs swizzle must match lhs swizzle. lhs_swizzle={lhs} rhs_swizzle={rhs}", SAME_SWIZZLE;
    VerifierMixed { lhs: Element, rhs: Element } => "tcgen05-verifier-mixed-types", VerificationError,
        "The lhs and the rhs must have the same element type, or both be fp8, but got {lhs} and \
         {rhs}.", SAME_TYPE;
    VerifierScale { scale: Element } => "tcgen05-verifier-scale", VerificationError,
        "Scales must be of type f8E8M0FNU or f8E4M3FN, but got {scale}.", SCALES;
    ScaleLayout { shape: Sizes } => "tcgen05-scale-layout", ValueError,
        "Cannot assign C(TMEMLayout(tiling=Tiling(tiles=((128, 4), (32, 1))), \
         warp_dims=(Replicated(times=4),), lane_dims=(-2,), vector_dim=-3)) to \
         scale_operand=a_scale, which is transposed to shape {shape}.", NO_TRANSPOSE;
    ConflictingLayouts => "tcgen05-conflicting-layouts", ValueError,
        "Failed to infer a possible set of layouts. This should only happen if user-provided \
         layout casts are unsatisfiable.", PACKED_LHS;
    TmemLhsScaledSparse => "tcgen05-tmem-lhs-scaled-sparse", NotImplementedError,
        "A in TMEM unsupported for block-scaled sparse matmuls",
        "JAX implements scales together with sparsity only for an lhs in shared memory.";
    TmemLhsRows { m: u64 } => "tcgen05-tmem-lhs-rows", NotImplementedError,
        "Only M=128 is supported for MMA with A in TMEM, but got M={m}",
        "A reference with 64 rows splits each over two lanes, but the tensor core needs a whole \
         row of the lhs in one.";
    TmemLhsLayout { expected: TmemLayout, layout: TmemLayout }
        => "tcgen05-tmem-lhs-layout", ValueError,
        "A layout mismatch: expected {expected}, got {layout}", PACKED_LHS;
    Tcgen05BareLhs { m: u64, k: u64, element: Element } => "tcgen05-bare-lhs", ValueError,
        "Expected a 4D memref, got: memref<{m}x{k}x{element}, #gpu.address_space<workgroup>>",
        CORE_TILE;
    Tcgen05Mixed { lhs: Element, rhs: Element } => "tcgen05-mixed-types", ValueError,
        "MMA requires A and B to have the same element type, except that FP8 types (f8E4M3FN and \
         f8E5M2) may be mixed; got: {lhs} and {rhs}", SAME_TYPE;
    ScaledRows => "tcgen05-scaled-rows", NotImplementedError,
        "MMA with block scaling is not supported for 1CTA M=64",
        "A block-scaled instruction computes at least 128 rows, in one block or over a pair.";
    SparseRows => "tcgen05-sparse-rows", NotImplementedError,
        "Sparse MMA not supported for M=64", "JAX lays out sparse metadata only for 128 rows.";
    SwizzleSpansGroups { swizzle: u32 } => "tcgen05-swizzle-spans-groups", ValueError,
        "Swizzle={swizzle} is too big for MMA with M=64. Try lowering it.",
        "With 64 rows, each half of n gets an instruction of its own, and must be at least one \
         swizzle wide.";
    SparseF32 => "tcgen05-sparse-f32", NotImplementedError,
        "Sparse MMA unsupported for f32",
        "Sparse tf32 keeps one element of every two, and JAX has no metadata for that pattern.";
    NeedsScales { element: Element } => "tcgen05-needs-scales", ValueError,
        "MMA with element type {element} only supports block scaling",
        "Only the block-scaled instructions read fp4 packed two to a byte.";
    TakesNoScales { element: Element } => "tcgen05-takes-no-scales", ValueError,
        "MMA with element type {element} does not support block scaling", SCALES;
    IntegerAccumulator { acc: Element } => "tcgen05-integer-accumulator", ValueError,
        "MMA with element type s8 only supports s32 accumulators, but got: {acc}", ACCUMULATORS;
    Tcgen05Accumulator { elements: Elements, allowed: Accumulators, acc: Element }
        => "tcgen05-accumulator", ValueError,
        "MMA with element type {elements} only supports accumulators of type {allowed}, but got: \
         {acc}", ACCUMULATORS;
    ScaledAccumulator { elements: Elements, acc: Element }
        => "tcgen05-scaled-accumulator", ValueError,
        "Block-scaled MMA with element type {elements} only supports f32 accumulators, but got: \
         {acc}", ACCUMULATORS;
    UnevenScales { k: u64, scales: u64 } => "tcgen05-uneven-scales", ValueError,
        "K={k} is not divisible by A scale second dimension {scales}",
        "Every scale covers the same number of elements.";
    Tcgen05Columns { blocks: u32, integer: &'static str, groups: &'static str, multiple: u64, n: u64 }
        => "tcgen05-columns", ValueError,
        "In {blocks} CTA{integer}{groups} MMA, N must be a multiple of {multiple}, got N={n}",
        "An instruction's columns come in steps of 8. JAX doubles the step for a block pair and \
         for integers. N is one block's share of n.";
    SparseColumns { n: u64 } => "tcgen05-sparse-columns", NotImplementedError,
        "N must be a multiple of 16 for sparse MMA, but got N={n}",
        "JAX implements sparse MMAs only in steps of 16 columns.";
    UnevenColumns { n: u64 } => "tcgen05-uneven-columns", NotImplementedError,
        "The only supported N > 256, is 512, but got N={n}", WIDE;
    CollectiveColumns => "tcgen05-collective-columns", ValueError,
        "Only N <= 128 are supported for collective MMA",
        "A block pair computes at most 256 columns, and each block holds half of the rhs.";
    TooManyColumns => "tcgen05-too-many-columns", ValueError,
        "Only N <= 512 are supported for MMA", WIDE;
    ScaleType { expected: &'static str, scale: Element } => "tcgen05-scale-type", ValueError,
        "Scale element type mismatch: expected {expected}, got {scale}", SCALES;
    ScaleBlock { expected: &'static str, block: u64 } => "tcgen05-scale-block", ValueError,
        "Scale block size mismatch: expected {expected}, got {block}", SCALES;
    F4Transpose { order: &'static str } => "tcgen05-f4-transpose", ValueError,
        "4-bit block scaled MMA only supports K-fastest operands, but {order}-fastest",
        "The tensor core cannot transpose elements narrower than a byte. Store the lhs as it is, \
         and the rhs transposed.";
    SparseSwizzle => "tcgen05-sparse-swizzle", NotImplementedError,
        "B tiling too small. Increase swizzle or transpose the input.",
        "A sparse instruction reads 64 bytes of the rhs along k, which must lie in one tile.";
    Tf32 => "tcgen05-tf32", NotImplementedError,
        "Unsupported input element type: tf32",
        "The chip multiplies tf32, but JAX does not emit that instruction.";
    Tcgen05Integers { target: &'static str } => "tcgen05-integers", ValueError,
        "{target} has no tcgen05_mma of integers.",
        "Only sm_100a has the instruction's kind::i8.";

    // A `tcgen05_mma` with `ptx`.
    PtxFields => "ptx-fields", ValueError,
        "With `ptx`, the tilings, acc_shape, rhs_k, acc_memory_space, lhs_packed and \
         scale_transpose keep their defaults, and the lhs is not in registers.",
        "Those fields describe references of JAX's, which an instruction does not have.";
    PtxSwizzle => "ptx-swizzle", ValueError,
        "With `ptx`, a swizzle is 16 (none), 32, 64 or 128, and 128 for K = 96 and for float32 \
         that is not K-major.",
        "Only the 128-byte swizzle has absolute leading addresses, and atoms of 32 bytes.";
    PtxInstruction { why: String } => "ptx-instruction", ValueError,
        "No tcgen05.mma does this: {why}.",
        "The PTX manual lists the types and shapes of each kind, in 9.7.16.2.1.";
    PtxOption { why: String } => "ptx-option", ValueError,
        "In `ptx`, {why}.",
        "Each qualifier and operand belongs to only some forms of the instruction.";
    PtxK96 { target: &'static str } => "ptx-k96", ValueError,
        "{target} has no tcgen05.mma with K = 96. It needs b300.",
        "Only sm_103a has that shape.";
}
