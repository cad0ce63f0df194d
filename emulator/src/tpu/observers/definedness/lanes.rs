//! How the marks of a computation's operands become those of its result.

use smallvec::SmallVec;
use tilesim_isa::tpu::{Across, Binary, Compute, Dimension, Matmul, Unary};

use super::origins::{DEFINED, Mark, Origins};
use crate::tpu::observers::reporter::Stamp;
use crate::tpu::units::compute;

impl Origins {
    /// The marks of a result of `lanes` lanes. Each operand comes as its values and its marks.
    pub(super) fn propagate(
        &mut self,
        now: Stamp,
        function: &Compute,
        operands: &[(&[u32], &[Mark])],
        lanes: usize,
    ) -> Vec<Mark> {
        let longest =
            operands.iter().filter(|operand| operand.1.is_empty()).map(|o| o.0.len()).max();
        let defined = vec![DEFINED; longest.unwrap_or(0)];
        let marks = operands.iter().map(|&(values, marks)| match marks {
            [] => &defined[..values.len()],
            _ => marks,
        });
        let marks: SmallVec<[_; 3]> = marks.collect();
        let mut out =
            if function.works_in_place() { marks[0].to_vec() } else { vec![DEFINED; lanes] };
        let rearrange = |out: &mut [Mark], function: &Compute, operands: &[&[u32]]| {
            compute::apply(function, out, operands, &mut Vec::new());
        };
        match *function {
            Compute::Splat(_)
            | Compute::Constant(_)
            | Compute::Iota(_)
            | Compute::Copy
            | Compute::AssumeMultiple(_) => {}
            Compute::Unary(op) if is_conversion(op) => {}
            Compute::Unary(_) => self.use_marks(now, &mut out),
            Compute::Binary(op) => {
                worsen(&mut out, marks[1]);
                // A defined operand that decides a bit operation alone masks the other.
                if let Binary::And | Binary::Or = op {
                    let decisive = if op == Binary::And { 0 } else { u32::MAX };
                    for (operand, marks) in operands.iter().zip(&marks) {
                        for ((out, &value), &mark) in out.iter_mut().zip(operand.0).zip(*marks) {
                            *out =
                                if value == decisive && mark == DEFINED { DEFINED } else { *out };
                        }
                    }
                }
                self.use_marks(now, &mut out);
            }
            Compute::Select => {
                rearrange(&mut out, function, &[marks[1], operands[2].0]);
                self.worsen_by_use(now, &mut out, operands[2].1);
            }
            Compute::Restride { .. } | Compute::Concatenate { .. } => {
                rearrange(&mut out, function, &marks);
            }
            Compute::Reduce { axis, .. } | Compute::ArgExtreme { axis, .. } => {
                out = worst_along(marks[0], axis);
                self.use_marks(now, &mut out);
            }
            Compute::Rotate { .. } if marks[1][0] != DEFINED => {
                out.fill(marks[1][0]);
                self.use_marks(now, &mut out);
            }
            Compute::Rotate { .. } => rearrange(&mut out, function, &[marks[0], operands[1].0]),
            Compute::Gather { .. } => {
                rearrange(&mut out, function, &[marks[0], operands[1].0]);
                self.worsen_by_use(now, &mut out, operands[1].1);
            }
            // The kernel may go on to extract the defined part, so that part speaks for the word.
            Compute::PackRows { parts, columns, .. } => {
                out.fill(Mark::MAX);
                for (row, narrow) in marks[0].chunks_exact(columns).enumerate() {
                    let wide = out[row / parts * columns..].iter_mut();
                    wide.zip(narrow).for_each(|(wide, &part)| *wide = part.min(*wide));
                }
            }
            Compute::UnpackRows { parts, columns, .. } => {
                for (row, narrow) in out.chunks_exact_mut(columns).enumerate() {
                    narrow.copy_from_slice(&marks[0][row / parts * columns..][..columns]);
                }
            }
            Compute::Across(how, size) => {
                // A lane that surely does not count spoils no other.
                let counted = marks[0].iter().zip(operands[1].0).zip(marks[1]);
                let counted =
                    counted.map(|((&value, &counts), &choice)| (value & counts).max(choice));
                let counted = Vec::from_iter(counted);
                if let Across::Scan(_) = how {
                    let worst_so_far = Compute::Across(Across::Scan(Binary::MaxUnsigned), size);
                    rearrange(&mut out, &worst_so_far, &[&counted, &vec![!0; lanes]]);
                    let mut passed = out.clone();
                    rearrange(&mut passed, &worst_so_far, &[marks[0], operands[1].0]);
                    worsen(&mut out, &passed);
                } else {
                    out.chunks_mut(size)
                        .zip(counted.chunks(size))
                        .for_each(|(out, row)| out.fill(worst(row)));
                }
                self.use_marks(now, &mut out);
            }
            Compute::Matmul(Matmul { m, k, n, rhs_transposed, .. }) => {
                let rows = worst_along(marks[0], Dimension { size: k, stride: 1 });
                let stride = if rhs_transposed { 1 } else { n };
                let columns = worst_along(marks[1], Dimension { size: k, stride });
                for (row, (out, mark)) in out.chunks_exact_mut(n).zip(rows).enumerate() {
                    out.fill(mark);
                    worsen(out, &columns[row / m * n..]);
                }
                self.use_marks(now, &mut out);
            }
        }
        if worst(&out) == DEFINED { Vec::new() } else { out }
    }

    /// Taints the lanes whose `choice`, such as a condition or a mask, is undefined.
    pub(super) fn worsen_by_use(&mut self, now: Stamp, marks: &mut [Mark], choice: &[Mark]) {
        let mut choice = choice.to_vec();
        self.use_marks(now, &mut choice);
        worsen(marks, &choice);
    }
}

fn is_conversion(op: Unary) -> bool {
    matches!(
        op,
        Unary::SignExtend(_)
            | Unary::ZeroExtend(_)
            | Unary::Decode(_)
            | Unary::Encode(_)
            | Unary::RoundTo(_)
            | Unary::SignedToFloat
            | Unary::UnsignedToFloat
            | Unary::FloatToSigned(_)
            | Unary::FloatToUnsigned(_)
    )
}

fn worst(marks: &[Mark]) -> Mark {
    marks.iter().fold(DEFINED, |worst, &mark| worst.max(mark))
}

fn worsen(marks: &mut [Mark], others: &[Mark]) {
    marks.iter_mut().zip(others).for_each(|(mark, &other)| *mark = other.max(*mark));
}

fn worst_along(marks: &[Mark], Dimension { size, stride }: Dimension) -> Vec<Mark> {
    if stride == 1 {
        return marks.chunks_exact(size).map(worst).collect();
    }
    let mut out = vec![DEFINED; marks.len() / size];
    for (out, slab) in out.chunks_exact_mut(stride).zip(marks.chunks_exact(size * stride)) {
        slab.chunks_exact(stride).for_each(|row| worsen(out, row));
    }
    out
}
