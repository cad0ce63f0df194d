//! Shapes and types as Mosaic GPU's messages print them.

use std::fmt;

use tilesim_isa::number::Dtype;

/// A Python tuple.
pub(super) struct Tuple<'a, T = u64>(pub &'a [T]);

impl<T: ToString> fmt::Display for Tuple<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = self.0.iter().map(T::to_string).collect();
        write!(f, "({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
    }
}

/// MLIR's name of a type, which has no sign.
pub(super) struct Mlir(pub Dtype);

impl fmt::Display for Mlir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Dtype::Int(bits) | Dtype::Uint(bits) => return write!(f, "i{bits}"),
            Dtype::Bool => "i1",
            Dtype::Float(format) => format.mlir_name(),
        })
    }
}
