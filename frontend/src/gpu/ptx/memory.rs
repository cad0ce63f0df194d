//! Loads, stores, atomics and address conversions (9.7.9, 9.7.13.5, 9.7.14.5).

use tilesim_isa::gpu::address::{LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW};
use tilesim_isa::gpu::alu::{AluOp, IntOp, Number};
use tilesim_isa::gpu::memory::{MemoryOp, Ordering, Transfer};
use tilesim_isa::gpu::{Address, Op, Space};

use super::arithmetic::counted;
use super::operands::vector_of;
use super::{Builder, Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn load_or_store(
        &mut self,
        loads: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let (space, ordering) = (m.space(), m.ordering().unwrap_or(Ordering::Weak));
        m.allow(&["ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"]);
        let (count, ty) = (m.count('v').unwrap_or(1), m.ty()?);
        let [first, second] = operands_of(operands)?;
        let (data, address) = if loads { (first, second) } else { (second, first) };
        vector_of(data, count)?;
        let bytes = count * ty.bits() as usize / 8;
        if !bytes.is_power_of_two() || bytes > Transfer::MAX_BYTES {
            return invalid(format!("no access has {bytes} bytes"));
        }
        let transfer = Transfer { bytes: bytes as u8, alignment: bytes as u8, ordering };
        let address = self.address(address, space)?;
        if loads {
            let words = self.builder.load(self.guard, address, transfer);
            self.write_parts(data, &words, ty)
        } else {
            let parts = self.read_parts(data, ty)?;
            self.builder.store(self.guard, address, transfer, &parts);
            Ok(())
        }
    }

    pub(super) fn atomic(
        &mut self,
        returns: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let (space, ordering, ty) = (m.space(), m.ordering().unwrap_or(Ordering::Relaxed), m.ty()?);
        let (Number::Signed(bits @ 16..=64) | Number::Unsigned(bits @ 16..=64), 1) =
            (ty.number, ty.count)
        else {
            return unknown_form();
        };
        let op = m.require(&[
            ("add", IntOp::Add),
            ("and", IntOp::And),
            ("or", IntOp::Or),
            ("xor", IntOp::Xor),
            ("inc", IntOp::Increment),
            ("dec", IntOp::Decrement),
            ("exch", IntOp::Exchange),
            ("cas", IntOp::CompareAndSwap),
            ("min", if ty.is_signed() { IntOp::MinSigned } else { IntOp::MinUnsigned }),
            ("max", if ty.is_signed() { IntOp::MaxSigned } else { IntOp::MaxUnsigned }),
        ])?;
        let count = usize::from(returns) + 2 + usize::from(op == IntOp::CompareAndSwap);
        let (result, sources) = counted(operands, count)?.split_at(returns.into());
        let address = self.address(&sources[0], space)?;
        let operands =
            [self.reg(&sources[1], bits.into())?, self.reg(&operands[count - 1], bits.into())?];
        let old = self.builder.fresh(bits.into());
        let transfer = Transfer { bytes: bits / 8, alignment: bits / 8, ordering };
        let update = AluOp::Int(op, bits);
        self.emit(Op::Memory(MemoryOp::Atomic {
            dst: old.reg,
            address,
            transfer,
            update,
            operands,
        }))?;
        result.iter().try_for_each(|result| self.write(result, old))
    }

    pub(super) fn matrix_transfer(
        &mut self,
        loads: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        m.allow(&["sync", "aligned", "m8n8", "b16"]);
        let (space, transposed) = (m.space(), m.take("trans"));
        let count = m.require(&[("x1", 1), ("x2", 2), ("x4", 4)])?;
        let [first, second] = operands_of(operands)?;
        if loads {
            let address = self.address(second, space)?;
            self.produce_words(first, count, |dst| {
                Op::Memory(MemoryOp::LoadMatrix { dst, address, transposed })
            })
        } else {
            let (address, src) = (self.address(first, space)?, self.read_words(second, count)?);
            self.emit(Op::Memory(MemoryOp::StoreMatrix { src, address, transposed }))
        }
    }

    pub(super) fn cvta(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (from_generic, space) = (m.take("to"), m.space());
        m.require(&[("u64", ())])?;
        let [dst, src] = operands_of(operands)?;
        let address = self.read(src, 64)?;
        let (from, to) =
            if from_generic { (Space::Generic, space) } else { (space, Space::Generic) };
        let converted = self.builder.change_space(address, from, to);
        self.write(dst, converted)
    }

    pub(super) fn mapa(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.space();
        let bits = m.require(&[("u32", 32), ("u64", 64)])?;
        let [dst, address, rank] = operands_of(operands)?;
        let (address, rank) = (self.read(address, bits)?, self.read(rank, 32)?);
        let in_first_block = self.builder.int_with(IntOp::And, address, !(0xff << RANK_SHIFT));
        let window = self.builder.int_with(IntOp::ShiftLeft, rank, RANK_SHIFT.into());
        let mapped = self.builder.int(IntOp::Or, in_first_block, window);
        self.write(dst, mapped)
    }
}

impl Builder {
    /// Returns the words loaded.
    pub fn load(
        &mut self,
        guard: Option<Scalar>,
        address: Address,
        transfer: Transfer,
    ) -> Vec<Scalar> {
        let bits = 8 * u32::from(transfer.bytes);
        let words: Vec<Scalar> =
            (0..bits).step_by(32).map(|done| self.fresh((bits - done).min(32))).collect();
        let dst = words.iter().map(|word| word.reg).collect();
        self.emit_if(guard, Op::Memory(MemoryOp::Load { dst, address, transfer }));
        words
    }

    pub fn store(
        &mut self,
        guard: Option<Scalar>,
        address: Address,
        transfer: Transfer,
        parts: &[Scalar],
    ) {
        let src = self.words(parts).iter().map(|word| word.reg).collect();
        self.emit_if(guard, Op::Memory(MemoryOp::Store { src, address, transfer }));
    }

    pub fn change_space(&mut self, address: Scalar, from: Space, to: Space) -> Scalar {
        let window = match (from, to) {
            (Space::Generic, Space::Generic) => return address,
            (Space::Shared, Space::Generic) => SHARED_WINDOW,
            (Space::Local, Space::Generic) => LOCAL_WINDOW,
            _ => return self.resize(address, 32),
        };
        let offset = self.resize(address, 64);
        self.int_with(IntOp::Add, offset, window)
    }
}
