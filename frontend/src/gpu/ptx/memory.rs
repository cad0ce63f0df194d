//! Loads, stores and address conversions (9.7.9, 9.7.14.5).

use tilesim_isa::gpu::address::{
    DYNAMIC_SHARED_START, LOCAL_WINDOW, PARAMETERS, RANK_SHIFT, SHARED_WINDOW,
};
use tilesim_isa::gpu::alu::{Comparison, IntOp};
use tilesim_isa::gpu::memory::{FillOp, MatrixLayout, MemoryOp, Transfer};
use tilesim_isa::gpu::semantics::Semantics;
use tilesim_isa::gpu::{Address, Op, Space};

use super::operands::{inside_brackets, vector_of};
use super::{
    Builder, Lowered, Lowering, Modifiers, PtxType, Scalar, invalid, operands_of, unknown_form,
};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn load_or_store(
        &mut self,
        loads: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        let space = match m.take_any(&["param", "param::entry", "param::func"]) {
            Some("param::func") => Some(Space::Local),
            Some("param") if self.is_in_a_call() => Some(Space::Local),
            Some(_) => None,
            None => Some(m.space()),
        };
        if m.take("proxy::readonly") && !m.has("nc") {
            m.imply("nc");
        }
        let semantics = m.semantics(Semantics::WEAK);
        let operands = m.without_cache_hints(operands);
        m.allow(&["ca", "cg", "cs", "lu", "cv", "wb", "wt", "mmio"]);
        let (count, ty) = (m.count('v').unwrap_or(1), m.ty()?);
        let [first, second] = operands_of(operands)?;
        let (data, address) = if loads { (first, second) } else { (second, first) };
        let elements = vector_of(data, count)?;
        let bytes = count * ty.bits() as usize / 8;
        if !bytes.is_power_of_two() || bytes > Transfer::MAX_BYTES {
            return invalid(format!("an access cannot have a size of {bytes} bytes"));
        }
        let (bytes, element) = (bytes as u8, (bytes / count) as u8);
        let transfer = Transfer { bytes, alignment: bytes, element, semantics };
        let address = match space {
            Some(space) => self.address(address, space)?,
            None => self.parameter_address(inside_brackets(address)?)?,
        };
        if bytes < 32 || !elements.contains(&Operand::Sink) {
            return self.transfer(loads, data, address, transfer, ty);
        }
        // A vector of 256 bits leaves the bytes of its sinks alone.
        let start = Scalar { reg: address.base, bits: 64, origin: address.origin };
        for (at, data) in (0..).zip(elements).filter(|it| *it.1 != Operand::Sink) {
            let base = self.builder.int_with(IntOp::Add, start, at * u64::from(element)).reg;
            let alignment = if at == 0 { bytes } else { element };
            let transfer = Transfer { bytes: element, alignment, ..transfer };
            self.transfer(loads, data, Address { base, ..address }, transfer, ty)?;
        }
        Ok(())
    }

    fn transfer(
        &mut self,
        loads: bool,
        data: &Operand,
        address: Address,
        transfer: Transfer,
        ty: PtxType,
    ) -> Lowered {
        if loads {
            let words = self.builder.load(self.guard, address, transfer);
            self.write_parts(data, &words, ty)
        } else {
            let parts = self.read_parts(data, ty)?;
            self.builder.store(self.guard, address, transfer, &parts);
            Ok(())
        }
    }

    /// `st.bulk`
    pub(super) fn bulk_store(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.take("weak");
        let (space, [address, bytes, value]) = (m.space(), operands_of(operands)?);
        if self.immediate(value)? != 0 {
            return invalid("it can store only zeros");
        }
        let (address, bytes) = (self.address(address, space)?, self.reg(bytes, 64)?);
        self.emit(Op::Fill(FillOp::Zeros { address, bytes }))
    }

    pub(super) fn discard(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["global", "L2"]);
        let [address, bytes] = operands_of(operands)?;
        if self.immediate(bytes)? != FillOp::LINE_BYTES as i64 {
            return invalid(format!("its size must be {}", FillOp::LINE_BYTES));
        }
        let address = self.address(address, Space::Generic)?;
        self.emit(Op::Fill(FillOp::Discard { address }))
    }

    pub(super) fn matrix_transfer(
        &mut self,
        loads: bool,
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        m.allow(&["sync", "aligned"]);
        let space = m.space();
        let shape = m.take_any(&["m8n8", "m8n16", "m16n16", "m16n8"]).unwrap_or_default();
        let bits = if m.take("b8x16") {
            m.require(&[("b6x16_p32", 6), ("b4x16_p64", 4)])?
        } else {
            m.require(&[("b16", 16), ("b8", 8)])?
        };
        let (layout, registers) = match (shape, bits, m.take("trans")) {
            ("m8n8", 16, false) => (MatrixLayout::M8n8, 1),
            ("m8n8", 16, true) => (MatrixLayout::M8n8Transposed, 1),
            ("m8n16", ..8, false) if loads => (MatrixLayout::M8n16(bits), 1),
            ("m16n16", ..=8, true) if loads => (MatrixLayout::M16n16Transposed(bits), 2),
            ("m16n8", 8, true) if !loads => (MatrixLayout::M16n8Transposed, 1),
            _ => return unknown_form(),
        };
        let count = registers * m.require(&[("x1", 1), ("x2", 2), ("x4", 4)])?;
        if count > 4 {
            return invalid("a warp has addresses for only 32 rows");
        }
        let [first, second] = operands_of(operands)?;
        if loads {
            let address = self.address(second, space)?;
            self.produce_words(first, count, |dst| {
                Op::Memory(MemoryOp::LoadMatrix { dst, address, layout })
            })
        } else {
            let (address, src) = (self.address(first, space)?, self.read_words(second, count)?);
            self.emit(Op::Memory(MemoryOp::StoreMatrix { src, address, layout }))
        }
    }

    pub(super) fn cvta(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let (from_generic, space) = (m.take("to"), m.space());
        let is_parameter = m.take_any(&["param", "param::entry"]).is_some();
        m.require(&[("u64", ())])?;
        let [dst, src] = operands_of(operands)?;
        let address = self.read(src, 64)?;
        let (from, to) =
            if from_generic { (Space::Generic, space) } else { (space, Space::Generic) };
        let converted = if is_parameter {
            let op = if from_generic { IntOp::Sub } else { IntOp::Add };
            self.builder.int_with(op, address, PARAMETERS)
        } else {
            self.builder.change_space(address, from, to)
        };
        self.write(dst, converted)
    }

    pub(super) fn isspacep(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let [dst, address] = operands_of(operands)?;
        let address = self.read(address, 64)?;
        let (space, constants) = (m.verb(), self.constant_window());
        let builder = &mut *self.builder;
        let mut lies_in = |start: u64, end: u64| {
            let offset = builder.int_with(IntOp::Sub, address, start);
            builder.compare_with(Comparison::LessUnsigned, offset, end.wrapping_sub(start))
        };
        let is_inside = match space {
            "shared::cluster" => lies_in(SHARED_WINDOW, SHARED_WINDOW + (1 << 32)),
            "shared" | "shared::cta" => {
                let own = builder.dynamic_shared_memory();
                let own = builder.change_space(own, Space::Shared, Space::Generic);
                // The driver's part comes first.
                let own = builder.int_with(IntOp::Sub, own, DYNAMIC_SHARED_START.into());
                let offset = builder.int(IntOp::Sub, address, own);
                let bytes = u64::from(builder.shape.shared_bytes) + u64::from(DYNAMIC_SHARED_START);
                builder.compare_with(Comparison::LessUnsigned, offset, bytes)
            }
            "local" => lies_in(LOCAL_WINDOW, LOCAL_WINDOW + (1 << 32)),
            "const" => lies_in(constants.start, constants.end),
            "param" | "param::entry" => lies_in(PARAMETERS, PARAMETERS + (1 << 32)),
            // Everything outside the other windows, which wraps round to null (6.4.1.1).
            "global" => {
                let is_off_chip = lies_in(PARAMETERS, SHARED_WINDOW);
                let is_constant = lies_in(constants.start, constants.end);
                let is_not_constant = builder.not(is_constant);
                builder.int(IntOp::And, is_off_chip, is_not_constant)
            }
            _ => return unknown_form(),
        };
        self.write(dst, is_inside)
    }

    pub(super) fn getctarank(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["shared::cluster", "u32", "u64"]);
        let [dst, address] = operands_of(operands)?;
        let address = self.read(address, 32)?;
        let rank = self.builder.int_with(IntOp::ShiftRightUnsigned, address, RANK_SHIFT.into());
        self.write(dst, Scalar { origin: None, ..rank })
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
