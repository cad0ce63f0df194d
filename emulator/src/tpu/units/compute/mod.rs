//! The vector and matrix units: pure functions over lanes.

mod across;
mod convert;
mod elementwise;
mod matmul;
mod shape;
mod transpose;

use tilesim_isa::tpu::Compute;

/// Computes `function` into `out`.
///
/// If the function works in place, `out` holds its first operand and `operands` the others.
pub(in crate::tpu) fn apply(
    function: &Compute,
    out: &mut [u32],
    operands: &[&[u32]],
    scratch: &mut Vec<u32>,
) {
    match *function {
        Compute::Splat(lane) => out.fill(lane),
        Compute::Constant(ref lanes) => out.copy_from_slice(lanes),
        Compute::Copy | Compute::AssumeMultiple(_) => {}
        Compute::Unary(op) => elementwise::unary(op, out),
        Compute::Binary(op) => elementwise::binary(op, out, operands[0]),
        Compute::Select => elementwise::select(out, operands[0], operands[1]),
        Compute::Iota(ref dimensions) => shape::iota(out, dimensions),
        Compute::Restride { offset, ref dimensions } => {
            shape::restride(out, &operands[0][offset..], dimensions);
        }
        Compute::Concatenate { outer } => shape::concatenate(out, operands, outer),
        Compute::Reduce { op, axis } => shape::reduce(out, operands[0], op, axis, scratch),
        Compute::ArgExtreme { largest, axis } => {
            shape::arg_extreme(out, operands[0], largest, axis)
        }
        Compute::Rotate { axis, skew } => {
            shape::rotate(out, operands[0], operands[1][0] as i32, axis, skew);
        }
        Compute::Gather { axis, picks } => {
            shape::gather(out, operands[0], operands[1], axis, picks)
        }
        Compute::PackRows { parts, bits, columns } => {
            shape::pack_rows(out, operands[0], parts, bits, columns);
        }
        Compute::UnpackRows { parts, bits, columns } => {
            shape::unpack_rows(out, operands[0], parts, bits, columns);
        }
        Compute::Matmul(sizes) => matmul::multiply(out, operands[0], operands[1], sizes),
        Compute::Across(how, size) => {
            let rows = operands[0].chunks(size).zip(operands[1].chunks(size));
            for (out, (values, mask)) in out.chunks_mut(size).zip(rows) {
                across::row(how, out, values, mask);
            }
        }
    }
}
