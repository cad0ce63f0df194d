//! `tcgen05` (9.7.16.7 to 9.7.16.12).

use tilesim_isa::gpu::Op;
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::tcgen05::{Kind, Lhs, Mma, Tcgen05Op, TmemTransfer, TransferShape};

use super::arithmetic::counted;
use super::operands::{elements, inside_brackets};
use super::{Lowered, Lowering, Modifiers, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn tcgen05(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned", "b32", "b64"]);
        let (verb, paired) = (m.verb(), m.paired());
        let op = match verb {
            "alloc" => {
                let [result, columns] = operands_of(operands)?;
                Tcgen05Op::Alloc {
                    result: self.address(result, m.space())?,
                    columns: self.reg(columns, 32)?,
                    paired,
                }
            }
            "dealloc" => {
                let [address, columns] = operands_of(operands)?;
                Tcgen05Op::Dealloc {
                    address: self.reg(address, 32)?,
                    columns: self.reg(columns, 32)?,
                    paired,
                }
            }
            "relinquish_alloc_permit" => Tcgen05Op::RelinquishAllocPermit,
            "wait::ld" => Tcgen05Op::WaitLoads,
            "wait::st" => Tcgen05Op::WaitStores,
            "commit" => {
                m.take("mbarrier::arrive::one");
                let space = m.space();
                let operands = counted(operands, 1 + usize::from(m.take("multicast::cluster")))?;
                let multicast = self.optional_reg(operands.get(1), 16)?;
                Tcgen05Op::Commit { mbarrier: self.address(&operands[0], space)?, multicast }
            }
            "mma" => Tcgen05Op::Mma(self.tcgen05_mma(m, paired, operands)?),
            "ld" | "st" => return self.tmem_transfer(verb == "ld", m, operands),
            "fence::before_thread_sync" => return self.emit(Op::Fence(Fence::BeforeThreadSync)),
            "fence::after_thread_sync" => return self.emit(Op::Fence(Fence::AfterThreadSync)),
            _ => return unknown_form(),
        };
        self.emit(Op::Tcgen05(Box::new(op)))
    }

    fn tmem_transfer(&mut self, loads: bool, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let packed = m.take(if loads { "pack::16b" } else { "unpack::16b" });
        let Some(repetitions) = m.count('x') else { return unknown_form() };
        let mut shape = m.require(&[
            ("32x32b", TransferShape::L32x32b),
            ("16x64b", TransferShape::L16x64b),
            ("16x128b", TransferShape::L16x128b),
            ("16x256b", TransferShape::L16x256b),
            ("16x32bx2", TransferShape::L16x32bx2 { split: 0 }),
        ])?;
        let (data, address) = match (&mut shape, operands) {
            (TransferShape::L16x32bx2 { split }, [first, second, third]) => {
                let (data, address, columns) =
                    if loads { (first, second, third) } else { (third, first, second) };
                *split = self.small_immediate::<u16>(columns)?.into();
                (data, address)
            }
            (TransferShape::L16x32bx2 { .. }, _) => return invalid("expected 3 operands"),
            _ => {
                let [first, second] = operands_of(operands)?;
                if loads { (first, second) } else { (second, first) }
            }
        };
        let count = repetitions * shape.registers();
        if !count.is_power_of_two() || count > 128 {
            return invalid("a thread moves a power of two of registers, up to 128");
        }
        let address = self.reg(inside_brackets(address)?, 32)?;
        let transfer = |registers| TmemTransfer { registers, address, shape, packed };
        if loads {
            return self.produce_words(data, count, |registers| {
                Op::Tcgen05(Box::new(Tcgen05Op::Load(transfer(registers))))
            });
        }
        let registers = self.read_words(data, count)?;
        self.emit(Op::Tcgen05(Box::new(Tcgen05Op::Store(transfer(registers)))))
    }

    fn tcgen05_mma(
        &mut self,
        m: &mut Modifiers,
        paired: bool,
        operands: &[Operand],
    ) -> Lowered<Mma> {
        let kind = m.require(&[
            ("kind::f16", Kind::F16),
            ("kind::tf32", Kind::Tf32),
            ("kind::f8f6f4", Kind::F8f6f4),
            ("kind::i8", Kind::I8),
        ])?;
        // The collector only saves reading A again.
        m.take_with(|part| part.strip_prefix("collector::a::"));
        let (d, a, b, descriptor, accumulate) = match operands {
            [d, a, b, descriptor, accumulate] => (d, a, b, descriptor, accumulate),
            [d, a, b, descriptor, disabled @ Operand::Vector(_), accumulate]
                if elements(disabled)
                    .iter()
                    .all(|lanes| matches!(self.immediate(lanes), Ok(0))) =>
            {
                (d, a, b, descriptor, accumulate)
            }
            _ => return unknown_form(),
        };
        Ok(Mma {
            kind,
            paired,
            d: self.reg(inside_brackets(d)?, 32)?,
            a: match inside_brackets(a) {
                Ok(address) => Lhs::Tmem(self.reg(address, 32)?),
                Err(_) => Lhs::Shared(self.descriptor(a)?),
            },
            b: self.descriptor(b)?,
            instruction_descriptor: self.reg(descriptor, 32)?,
            accumulate: self.reg(accumulate, 1)?,
        })
    }
}
