//! Pure functions from tiles to a tile.

use crate::number::Float;

/// What to compute. The result's length is that of its slot.
#[derive(Clone, Debug, PartialEq)]
pub enum Compute {
    Splat(u32),
    Constant(Vec<u32>),
    Copy,
    /// A copy of a scalar that the kernel promises to be a multiple of this.
    AssumeMultiple(u32),
    Unary(Unary),
    Binary(Binary),
    /// Operands: the value if true, the value if false, the condition.
    Select,
    /// Each lane is the sum of its coordinates times their strides.
    Iota(Vec<Dimension>),
    /// Reads the operand with any strides: a broadcast, a transpose or a slice.
    Restride {
        offset: usize,
        dimensions: Vec<Dimension>,
    },
    /// Cuts each operand into `outer` runs, and takes one from each in turn.
    Concatenate {
        outer: usize,
    },
    /// Combines the elements along an axis, in a fixed tree.
    Reduce {
        op: Binary,
        axis: Dimension,
    },
    /// The first position of the largest or smallest float along an axis. A NaN beats any number.
    ArgExtreme {
        largest: bool,
        axis: Dimension,
    },
    /// Rolls an axis by the second operand, plus `skew.0` times the coordinate along `skew.1`.
    Rotate {
        axis: Dimension,
        skew: Option<(i32, Dimension)>,
    },
    /// Picks along an axis by the second operand, modulo its size. The result has `picks` there.
    Gather {
        axis: Dimension,
        picks: usize,
    },
    /// Joins the low `bits` of `parts` neighbouring rows, the first row lowest.
    PackRows {
        parts: usize,
        bits: u32,
        columns: usize,
    },
    /// The inverse of `PackRows`. Bits above `bits` are left unspecified.
    UnpackRows {
        parts: usize,
        bits: u32,
        columns: usize,
    },
    /// Operands: the left and the right matrices.
    Matmul(Matmul),
    /// Works on each row of this many lanes. Operands: the values, and a mask of those that count.
    Across(Across, usize),
}

/// What a SparseCore's cross-lane unit does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Across {
    /// Combines each lane with those before it. The lanes before the first that counts pass through.
    Scan(Binary),
    /// The lanes' numbers in the stable order of their values, and then those that do not count.
    Order { is_float: bool, is_descending: bool },
    /// How often the lane's value has come so far. It is 1 for a lane that does not count.
    Occurrences,
    /// Whether the lane counts, and its value does not come again.
    IsLast,
}

impl Compute {
    /// Whether the result may share the slot of the first operand.
    pub fn works_in_place(&self) -> bool {
        matches!(
            self,
            Compute::Copy
                | Compute::AssumeMultiple(_)
                | Compute::Unary(_)
                | Compute::Binary(_)
                | Compute::Select
        )
    }
}

/// One axis of a tile, with the distance in lanes between its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    pub size: usize,
    pub stride: usize,
}

/// A batch of `m × k` by `k × n` products, summed in `f32` or in wrapping `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matmul {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    /// The right matrices are stored as `n × k`. Never set together with `integer`.
    pub rhs_transposed: bool,
    pub integer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    /// Keeps this many low bits, as a signed number.
    SignExtend(u32),
    ZeroExtend(u32),
    /// From a format's encoding to a lane.
    Decode(Float),
    /// From a lane that holds a value of the format to its encoding.
    Encode(Float),
    /// To the nearest value of the format, ties to even.
    RoundTo(Float),
    /// XLA's `reduce_precision`: to nearest even, with no subnormals in a narrower range.
    ReducePrecision {
        exponent_bits: u32,
        fraction_bits: u32,
    },
    SignedToFloat,
    UnsignedToFloat,
    /// Truncates, and saturates at this many bits.
    FloatToSigned(u32),
    FloatToUnsigned(u32),
    AbsInt,
    LeadingZeros,
    CountOnes,
    Neg,
    Abs,
    Ceil,
    Floor,
    Trunc,
    RoundAway,
    RoundEven,
    IsNotFinite,
    Reciprocal,
    Sqrt,
    Rsqrt,
    Exp,
    Exp2,
    Expm1,
    Log,
    Log2,
    Log1p,
    Logistic,
    Sin,
    Cos,
    Tan,
    Tanh,
    Erf,
}

/// Integers wrap. Division by zero and overlong shifts give what XLA defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    AddInt,
    SubInt,
    MulInt,
    MulHighSigned,
    MulHighUnsigned,
    DivSigned,
    DivUnsigned,
    RemSigned,
    RemUnsigned,
    MaxSigned,
    MaxUnsigned,
    MinSigned,
    MinUnsigned,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRightSigned,
    ShiftRightUnsigned,
    CompareSigned(Relation),
    CompareUnsigned(Relation),
    Compare(Relation),
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    /// A NaN wins, and +0 is above -0.
    Maximum,
    Minimum,
    Pow,
    Atan2,
    CopySign,
    /// To one of the two nearest values of the format, or whole numbers. The one that is further
    /// from zero is taken if the right operand, as a fraction of 2^32, is below the remainder.
    RoundStochastically(Option<Float>),
}

/// The outcomes for which a comparison is true.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relation {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
    pub unordered: bool,
}
