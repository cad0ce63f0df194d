//! `wmma` (9.7.14.4), as plain accesses and tiles of `mma.sync`.
//!
//! The manual leaves the fragments open. From sm_80 on they are those of `mma.sync`, tile after tile,
//! and `m8n32k16` is the transpose of `m32n8k16`. `docs/reference/tensor-cores.md` has the sources.

use tilesim_isa::gpu::alu::{IntOp, Number};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::mma_sync::{COLUMNS, Product, ROWS, WmmaAccess, rhs_position};
use tilesim_isa::gpu::wgmma::{accumulator_position, lhs_position};
use tilesim_isa::gpu::{Address, LANES, Op};
use tilesim_isa::mma::{Accumulator, Arithmetic, Element, Unit, WarpCore};
use tilesim_isa::number::Float;

use super::mma_sync::{has_f16_sums, shape};
use super::operands::inside_brackets;
use super::{Builder, Lowered, Lowering, Modifiers, Scalar, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

/// Each with the widths that A and B may have.
const SHAPES: [([usize; 3], &[usize]); 7] = [
    ([16, 16, 16], &[8, 16]),
    ([32, 8, 16], &[8, 16]),
    ([8, 32, 16], &[8, 16]),
    ([16, 16, 8], &[32]),
    ([8, 8, 4], &[64]),
    ([8, 8, 32], &[4]),
    ([8, 8, 128], &[1]),
];
const FACTORS: &[(&str, usize)] = &[
    ("f16", 16),
    ("bf16", 16),
    ("tf32", 32),
    ("f64", 64),
    ("s8", 8),
    ("u8", 8),
    ("s4", 4),
    ("u4", 4),
    ("b1", 1),
];
const SUMS: &[(&str, usize)] = &[("f16", 16), ("f32", 32), ("s32", 32), ("f64", 64)];

/// A and B of f16 have this many registers, as on Volta, and repeat themselves to fill them.
const F16_REGISTERS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Matrix {
    A,
    B,
    Sums,
}

/// A *line* is the row or the column that the four lanes of a quad share.
#[derive(Clone, Copy)]
struct Fragment {
    shape: [usize; 3],
    matrix: Matrix,
    bits: usize,
}

impl Fragment {
    fn new(shape: [usize; 3], matrix: Matrix, bits: usize) -> Lowered<Fragment> {
        match SHAPES.iter().find(|row| row.0 == shape) {
            Some((_, widths)) if matrix == Matrix::Sums || widths.contains(&bits) => {
                Ok(Fragment { shape, matrix, bits })
            }
            _ => invalid("the tensor core lacks this shape"),
        }
    }

    fn is_transposed(self) -> bool {
        self.shape[0] < self.shape[1]
    }

    fn lines_are_rows(self) -> bool {
        self.matrix == Matrix::A || (self.matrix == Matrix::Sums && !self.is_transposed())
    }

    /// How many lines there are, and the elements of each.
    fn size(self) -> [usize; 2] {
        let [m, n, k] = self.shape;
        match self.matrix {
            Matrix::A => [m, k],
            Matrix::B => [n, k],
            Matrix::Sums => [m.max(n), m.min(n)],
        }
    }

    fn register_bits(self) -> usize {
        self.bits.max(32)
    }

    fn per_register(self) -> usize {
        self.register_bits() / self.bits
    }

    /// Without repetitions.
    fn registers(self) -> usize {
        self.size().iter().product::<usize>() / LANES / self.per_register()
    }

    /// The lines of A or B that one `mma.sync` takes.
    fn tile_lines(self) -> usize {
        let is_left = (self.matrix == Matrix::A) != self.is_transposed();
        self.size()[0].min(if is_left { ROWS } else { COLUMNS })
    }

    fn tile_registers(self) -> usize {
        self.registers() * self.tile_lines() / self.size()[0]
    }

    /// The line of a register of lane 0, and where along it the register starts.
    fn position(self, register: usize) -> (usize, usize) {
        if self.matrix == Matrix::Sums {
            let (element, of_band) = (register * self.per_register(), self.size()[1] / 2);
            let (line, along) = accumulator_position(0, element % of_band);
            return (line + ROWS * (element / of_band), along);
        }
        let (lines, count) = (self.tile_lines(), self.tile_registers());
        let within = if lines == ROWS { lhs_position } else { rhs_position };
        let (line, word) = within(0, register % count);
        (line + lines * (register / count), word * self.per_register())
    }

    /// The elements between two lanes of a quad.
    fn lane_step(self) -> usize {
        if self.matrix == Matrix::Sums { 2 } else { self.per_register() }
    }
}

impl Lowering<'_, '_> {
    pub(super) fn wmma(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned"]);
        let (verb, shape) = (m.verb(), shape(m)?);
        let (matrix, types) = match (verb, m.take_any(&["a", "b", "c", "d"])) {
            ("mma", None) => return self.wmma_multiply(shape, m, operands),
            ("load", Some("a")) => (Matrix::A, FACTORS),
            ("load", Some("b")) => (Matrix::B, FACTORS),
            ("load", Some("c")) | ("store", Some("d")) => (Matrix::Sums, SUMS),
            _ => return unknown_form(),
        };
        let repeats = matrix != Matrix::Sums && m.has("f16");
        let (by_rows, space) = (m.require(&[("row", true), ("col", false)])?, m.space());
        let fragment = Fragment::new(shape, matrix, m.require(types)?)?;
        let (data, place, stride) = match (verb, operands) {
            ("load", [data, place, stride @ ..]) | (_, [place, data, stride @ ..])
                if stride.len() < 2 =>
            {
                (data, place, stride.first())
            }
            _ => return invalid("wrong number of operands"),
        };
        let start = self.address(place, space)?;
        let bits = self.address_bits(inside_brackets(place)?, start.space);
        let (addresses, bytes) = self.wmma_places(fragment, by_rows, (start, bits), stride)?;

        let (count, register_bits) = (fragment.registers(), fragment.register_bits() as u32);
        let transfer = Transfer::weak(bytes, bytes);
        if verb == "load" {
            let load = |address| self.builder.load(self.guard, address, transfer);
            let parts: Vec<Scalar> = addresses.into_iter().flat_map(load).collect();
            let words = self.builder.regroup(&parts, vec![register_bits; count]);
            let copies = if repeats { F16_REGISTERS / count } else { 1 };
            return self.write_fragment(data, &words.repeat(copies));
        }
        let words = self.read_fragment(data, count, register_bits)?;
        let parts = self.builder.regroup(&words, addresses.iter().map(|_| 8 * u32::from(bytes)));
        for (address, part) in addresses.into_iter().zip(parts) {
            self.builder.store(self.guard, address, transfer, &[part]);
        }
        Ok(())
    }

    /// Begins an access. Returns where a lane's pieces are, in the order of its fragment, and their size.
    fn wmma_places(
        &mut self,
        fragment: Fragment,
        by_rows: bool,
        (start, address_bits): (Address, u32),
        stride: Option<&Operand>,
    ) -> Lowered<(Vec<Address>, u8)> {
        let is_along_lines = by_rows == fragment.lines_are_rows();
        let piece_bits = if is_along_lines { fragment.register_bits() } else { fragment.bits };
        if piece_bits < 8 {
            return invalid("A must be row-major, and B column-major");
        }
        let leading = fragment.size()[usize::from(is_along_lines)];
        let stride = match stride {
            Some(stride) => self.read(stride, 32)?,
            None => self.builder.constant(leading as u64, 32),
        };
        // The least that both the PTX manual and CUDA's ask for, and that a default stride gives.
        let held = fragment.registers() * fragment.register_bits();
        let alignment = (held.min(leading * fragment.bits) / 8).min(16) as u32;
        let element_bits = fragment.bits as u32;
        let access =
            WmmaAccess { address: start.base, stride: stride.reg, element_bits, alignment };
        self.emit(Op::WmmaAccess(access))?;

        let lane = self.read(&Operand::Name("%laneid".into()), 32)?;
        let builder = &mut *self.builder;
        let stride = builder.resize(stride, address_bits);
        let stride = builder.int_with(IntOp::Mul, stride, fragment.bits as u64);
        let stride = builder.int_with(IntOp::ShiftRightUnsigned, stride, 3);
        // In bytes, for so many lines and so many elements along them.
        let offset = |builder: &mut Builder, (line, along): (usize, usize)| {
            let (major, minor) = if is_along_lines { (line, along) } else { (along, line) };
            let strides = builder.int_with(IntOp::Mul, stride, major as u64);
            builder.int_with(IntOp::Add, strides, (minor * fragment.bits / 8) as u64)
        };
        let mut own = Scalar { reg: start.base, bits: address_bits, origin: start.origin };
        for (first, bits, step) in [(2, 3, (1, 0)), (0, 2, (0, fragment.lane_step()))] {
            let (index, step) = (builder.extract(lane, first, bits), offset(builder, step));
            let index = builder.resize(index, address_bits);
            let bytes = builder.int(IntOp::Mul, index, step);
            own = builder.int(IntOp::Add, own, bytes);
        }
        let mut addresses = Vec::new();
        for (line, along) in (0..fragment.registers()).map(|it| fragment.position(it)) {
            for piece in 0..fragment.register_bits() / piece_bits {
                let bytes = offset(builder, (line, along + piece));
                addresses.push(Address { base: builder.int(IntOp::Add, own, bytes).reg, ..start });
            }
        }
        Ok((addresses, (piece_bits / 8) as u8))
    }

    fn wmma_multiply(
        &mut self,
        shape: [usize; 3],
        m: &mut Modifiers,
        operands: &[Operand],
    ) -> Lowered {
        // A fragment is the same whichever way it was loaded.
        m.allow(&["row", "col"]);
        let is_f16 = !FACTORS.iter().any(|(name, _)| *name != "f16" && m.has(name));
        let (product, [d_bits, c_bits]) = if is_f16 {
            let bits = [m.require(&SUMS[..2])?, m.require(&SUMS[..2])?];
            let (unit, a) =
                (Unit::MmaSync(self.builder.chip.warp_core), Element::Float(Float::F16));
            let d = if bits == [16; 2] { Accumulator::F16 } else { Accumulator::F32 };
            (Product::Step(Arithmetic { unit, a, b: a, d, saturate: false }), bits)
        } else {
            let product = self.product(m)?;
            (product, [product.element_bits().max(32); 2])
        };
        let [d, a, b, c] = operands_of(operands)?;
        let mut tiles = |operand, matrix| -> Lowered<Vec<Vec<Scalar>>> {
            let fragment = Fragment::new(shape, matrix, product.element_bits())?;
            let count = if is_f16 { F16_REGISTERS } else { fragment.registers() };
            let words = self.read_fragment(operand, count, fragment.register_bits() as u32)?;
            let tiles = words[..fragment.registers()].chunks(fragment.tile_registers());
            Ok(tiles.map(<[Scalar]>::to_vec).collect())
        };
        let (a, b) = (tiles(a, Matrix::A)?, tiles(b, Matrix::B)?);
        let sums = Fragment::new(shape, Matrix::Sums, c_bits)?;
        let (left, right) = if sums.is_transposed() { (b, a) } else { (a, b) };
        let mut c = self.read_fragment(c, sums.registers(), sums.register_bits() as u32)?;
        if d_bits != c_bits {
            self.builder.mark_stand_in("wmma.mma with C and D of different types");
        }
        if c_bits < d_bits {
            c = self.converted(&c, Float::F16, Float::F32);
        }
        let pairs = left.iter().flat_map(|a| right.iter().map(move |b| (a, b)));
        let mut results = Vec::new();
        for ((a, b), c) in pairs.zip(c.chunks(c.len() / (left.len() * right.len()))) {
            results.extend(self.wmma_tile(product, a, b, c)?);
        }
        if d_bits == 16 && !has_f16_sums(product) {
            results = self.converted(&results, Float::F32, Float::F16);
        }
        self.write_fragment(d, &results)
    }

    fn wmma_tile(
        &mut self,
        product: Product,
        a: &[Scalar],
        b: &[Scalar],
        c: &[Scalar],
    ) -> Lowered<Vec<Scalar>> {
        let Product::Step(Arithmetic { a: Element::Tf32, unit, .. }) = product else {
            return self.multiply_tile(product, [a, b, c], None, None);
        };
        // Ampere rounds after four products either way. For later chips, only that depth is published.
        if unit != Unit::MmaSync(WarpCore::Ampere) {
            self.builder.mark_stand_in("wmma.mma in tf32");
        }
        let first = self.multiply_tile(product, [&a[..2], &b[..1], c], None, None)?;
        self.multiply_tile(product, [&a[2..], &b[1..], &first], None, None)
    }

    fn converted(&mut self, words: &[Scalar], from: Float, to: Float) -> Vec<Scalar> {
        let count = 32 * words.len() / from.bits() as usize;
        let elements = self.builder.regroup(words, vec![from.bits(); count]);
        let convert = |it| self.builder.convert(it, Number::Float(from), Number::Float(to));
        let elements: Vec<Scalar> = elements.into_iter().map(convert).collect();
        self.builder.words(&elements)
    }
}
