//! `multimem.st`, `multimem.red` and `multimem.ld_reduce` (9.7.9.14), as one access for each device.

use tilesim_isa::gpu::alu::{AluOp, FloatOp, IntOp, Number};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::semantics::Semantics;
use tilesim_isa::gpu::{Caveat, Op, Space};
use tilesim_isa::number::Float;

use super::operands::{inside_brackets, vector_of};
use super::{Lowered, Lowering, Modifiers, PtxType, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn multimem(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (verb, [first, second]) = (m.verb(), operands_of(operands)?);
        if verb == "ld_reduce" {
            return self.load_and_reduce(m, first, second);
        }
        if m.take("async") {
            self.emit(Op::Caveat(Caveat::UnawaitedWrite))?;
        }
        if verb == "st" && m.take_any(&["e4m3x4", "e5m2x4"]).is_some() {
            m.imply("b32");
        }
        // Unlike `red`, it has no modifier for keeping the subnormals of 16-bit floats.
        let ty = m.clone().ty()?.number;
        if verb == "red" && matches!(ty, Number::Float(Float::F16 | Float::Bf16)) {
            m.imply("noftz");
        }
        // Its scope is the system's unless it names one, and not the device's.
        if verb == "red" && !["cta", "cluster", "gpu", "sys"].iter().any(|scope| m.has(scope)) {
            m.imply("sys");
        }
        let modifiers = m.clone();
        for address in self.replicas(first)? {
            *m = modifiers.clone();
            let operands = [address, second.clone()];
            match verb {
                "st" => self.load_or_store(false, m, &operands)?,
                "red" => self.atomic(false, m, &operands)?,
                _ => return unknown_form(),
            }
        }
        Ok(())
    }

    fn replicas(&self, address: &Operand) -> Lowered<Vec<Operand>> {
        let base = inside_brackets(address)?;
        let replica = |offset| Operand::Sum(base.clone().into(), Operand::Integer(offset).into());
        let offsets = self.builder.device.replica_offsets();
        Ok(offsets.map(|offset| Operand::Address(vec![replica(offset)])).collect())
    }

    /// The manual leaves the order open. Here it is that of the devices.
    fn load_and_reduce(&mut self, m: &mut Modifiers, dst: &Operand, address: &Operand) -> Lowered {
        m.take("global");
        let (semantics, count) = (m.semantics(Semantics::WEAK), m.count('v').unwrap_or(1));
        let quads = [("e4m3x4", Float::E4m3), ("e5m2x4", Float::E5m2)];
        let ty = match m.choose(&quads) {
            Some(format) => PtxType { number: Number::Float(format), count: 4 },
            None => m.ty()?,
        };
        let wider = m.choose(&[("acc::f32", Float::F32), ("acc::f16", Float::F16)]);
        let accumulator = wider.map_or(ty.number, Number::Float);
        let op = reduction(m, accumulator)?;
        let bytes = vector_of(dst, count)?.len() * ty.bits() as usize / 8;
        if !matches!(bytes, 4 | 8 | 16) {
            return invalid(format!("an access cannot have a size of {bytes} bytes"));
        }
        let (bytes, element) = (bytes as u8, (bytes / count) as u8);
        let transfer = Transfer { bytes, alignment: bytes, element, semantics };
        let widths = vec![ty.number.bits(); count * ty.count as usize];
        let mut totals: Vec<Scalar> = Vec::new();
        for address in self.replicas(address)? {
            let address = self.address(&address, Space::Generic)?;
            let words = self.builder.load(self.guard, address, transfer);
            let elements = self.builder.regroup(&words, widths.iter().copied());
            for (at, element) in elements.into_iter().enumerate() {
                let element = self.recast(element, ty.number, accumulator);
                match totals.get_mut(at) {
                    Some(total) => *total = self.builder.alu(op, total.bits, &[*total, element]),
                    None => totals.push(element),
                }
            }
        }
        let results: Vec<Scalar> =
            totals.into_iter().map(|total| self.recast(total, accumulator, ty.number)).collect();
        self.write_parts(dst, &results, ty)
    }

    fn recast(&mut self, value: Scalar, from: Number, to: Number) -> Scalar {
        if from == to { value } else { self.builder.convert(value, from, to) }
    }
}

fn reduction(m: &mut Modifiers, number: Number) -> Lowered<AluOp> {
    let Number::Float(format) = number else {
        let is_signed = matches!(number, Number::Signed(_));
        let op = m.require(&[
            ("add", IntOp::Add),
            ("and", IntOp::And),
            ("or", IntOp::Or),
            ("xor", IntOp::Xor),
            ("min", if is_signed { IntOp::MinSigned } else { IntOp::MinUnsigned }),
            ("max", if is_signed { IntOp::MaxSigned } else { IntOp::MaxUnsigned }),
        ])?;
        return match number.bits() {
            bits @ (32 | 64) => Ok(AluOp::Int(op, bits as u8)),
            _ => unknown_form(),
        };
    };
    let op = m.require(&[
        ("add", FloatOp::Add),
        ("min", FloatOp::Min { keeps_nan: false }),
        ("max", FloatOp::Max { keeps_nan: false }),
    ])?;
    Ok(AluOp::Float(op, format))
}
