//! An MMA's result is undefined in the rows of A and the columns of B that have an undefined element.

use std::ops::Range;

use tilesim_isa::gpu::mma_sync::{COLUMNS, MmaSync, ScaleFields, rhs_position};
use tilesim_isa::gpu::sparsity::{Sparsity, partners};
use tilesim_isa::gpu::wgmma::{
    Lhs, ROWS_PER_WARP, Variant, Wgmma, accumulator_position, lhs_position,
};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::mma::{DEPTH_BYTES, Element};

use super::{Definedness, Mark, Taint, Taints, all_defined};
use crate::gpu::machine::{Access, SharedPointer, Source, TensorMma};
use crate::gpu::memory::Footprint;

/// A mark for each row of A or column of B; those past the end are defined. The B of a sparse MMA
/// has a mark for each byte of each column, until a row has [picked](Lines::picked) its own.
#[derive(Clone, Default)]
pub(super) struct Lines(Vec<Mark>);

impl Lines {
    pub(super) fn of(marks: Vec<Mark>) -> Lines {
        if all_defined(&marks) { Lines::default() } else { Lines(marks) }
    }

    pub fn part(&self, first: usize, count: usize) -> Lines {
        Lines::of(self.0.iter().skip(first).take(count).copied().collect())
    }

    /// Makes the lines from `first` on depend on `other`'s as well.
    pub fn include(&mut self, first: usize, other: &Lines) {
        if !other.is_defined() {
            self.0.resize(self.0.len().max(first + other.0.len()), Mark::DEFINED);
            self.0[first..].iter_mut().zip(&other.0).for_each(|(own, &mark)| *own = own.or(mark));
        }
    }

    /// The columns of a sparse MMA's B, for a row that uses these of their bytes.
    pub fn picked(&self, bytes: &[usize]) -> Lines {
        let column = |marks: &[Mark]| Mark::of_any(bytes.iter().map(|&byte| marks[byte]));
        Lines::of(self.0.chunks(2 * DEPTH_BYTES).map(column).collect())
    }

    /// A part of the B of `mma`, once its zero-column mask has been applied.
    pub fn masked(&self, mma: &TensorMma, part: usize) -> Lines {
        if self.is_defined() || !mma.column_mask.changes_b() {
            return self.clone();
        }
        let width = if mma.metadata.is_some() { 2 * DEPTH_BYTES } else { 1 };
        Lines::of(mma.masked(part, &self.0, width))
    }

    pub(super) fn is_defined(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, line: usize) -> Mark {
        self.0.get(line).copied().unwrap_or_default()
    }
}

impl Definedness<'_> {
    /// The lines of an operand that has just been read from shared memory.
    pub(super) fn shared_lines(
        &mut self,
        by: Access,
        source: &Source,
        footprint: &Footprint,
    ) -> Lines {
        let offset = footprint.chunks().first().copied().unwrap_or(0);
        let at = SharedPointer { block: source.block, offset, origin: source.origin };
        let Some(marks) = self.load_chunks(by, at, footprint) else { return Lines::default() };
        let bits = match source.element {
            Element::Float(format) if !source.packed => format.bits().min(8) as usize,
            _ => 8,
        };
        let (count, width) = (source.count as usize, source.element.bytes());
        let depth = source.depth_bytes();
        let mark = |line: usize, byte: usize| {
            let at = if source.transposed {
                (byte / width * count + line) * width + byte % width
            } else {
                line * depth + byte
            };
            // Sixteen narrow elements leave the end of their chunk unused.
            let (chunk, bit) = (at - at % Footprint::CHUNK, at % Footprint::CHUNK * bits);
            marks[chunk + bit / 8].or(marks[chunk + (bit + bits - 1) / 8])
        };
        let lines = (0..count).map(|line| (0..depth).map(move |byte| mark(line, byte)));
        Lines::of(if source.doubled {
            lines.flatten().collect()
        } else {
            lines.map(Mark::of_any).collect()
        })
    }
}

impl Taints {
    /// The lines of an operand in registers.
    fn lines(&self, regs: &[Reg], count: usize, at: fn(usize, usize) -> (usize, usize)) -> Lines {
        let mut lines = vec![Mark::DEFINED; count];
        for (index, &reg) in regs.iter().enumerate() {
            for lane in 0..LANES {
                let line = &mut lines[at(lane, index).0];
                *line = line.or(self.get(reg, lane).mark);
            }
        }
        Lines(lines)
    }

    /// `d` becomes `a * b + c`, of 16 rows and `columns` columns. `b` is one for all rows, or each row's.
    fn multiply(&mut self, d: &[Reg], a: &Lines, b: &[Lines], c: Option<&[Reg]>, columns: usize) {
        let elements = ROWS_PER_WARP * columns / LANES;
        // The register that has an element, and the element's bits in it.
        let place = |regs: &[Reg], element: usize| match elements / regs.len() {
            1 => (regs[element], u64::MAX),
            _ => (regs[element / 2], 0xffff << (16 * (element % 2))),
        };
        for lane in 0..LANES {
            let mut results = vec![Taint::default(); d.len()];
            for element in 0..elements {
                let (row, column) = accumulator_position(lane, element);
                let old = c.map(|c| place(c, element)).map_or(Mark::DEFINED, |(reg, bits)| {
                    let taint = self.get(reg, lane);
                    Taint::new(taint.bits & bits, taint.mark).mark
                });
                let mark = old.or(a.get(row)).or(b[row % b.len()].get(column)).computed();
                let (new, result) = (
                    Taint::new(place(d, element).1, mark),
                    &mut results[element * d.len() / elements],
                );
                *result = Taint::new(result.bits | new.bits, result.mark.or(new.mark));
            }
            d.iter().zip(results).for_each(|(&reg, taint)| self.set(reg, lane, taint));
        }
    }

    fn of_field(&self, reg: Reg, lane: usize, bytes: Range<usize>) -> Mark {
        let Taint { bits, mark } = self.get(reg, lane);
        Taint::new((bits >> (8 * bytes.start)) & ((1 << (8 * bytes.len())) - 1), mark).mark
    }

    /// Makes the rows of A depend on their metadata, and returns the columns of B for each.
    fn pick(&self, sparsity: Sparsity, indices: &[u64], a: &mut Lines, b: &Lines) -> Vec<Lines> {
        let field = |(lane, bytes)| self.of_field(sparsity.metadata, lane, bytes);
        let row = |row| Mark::of_any(sparsity.fields(row).map(field));
        a.include(0, &Lines::of((0..ROWS_PER_WARP).map(row).collect()));
        indices.iter().map(|&row| b.picked(&partners(sparsity.element_bytes, row))).collect()
    }

    /// A mark for each byte of each column of a sparse B.
    fn bytes_of_columns(&self, b: &[Reg]) -> Lines {
        let mut marks = vec![Mark::DEFINED; COLUMNS * 2 * DEPTH_BYTES];
        for (index, &reg) in b.iter().enumerate() {
            for lane in 0..LANES {
                let (column, word) = rhs_position(lane, index);
                for (byte, mark) in
                    marks[column * 2 * DEPTH_BYTES + 4 * word..][..4].iter_mut().enumerate()
                {
                    *mark = self.of_field(reg, lane, byte..byte + 1);
                }
            }
        }
        Lines::of(marks)
    }

    #[inline]
    pub fn wgmma(
        &mut self,
        mma: &Wgmma,
        [shared_a, b]: [&Lines; 2],
        accumulates: bool,
        indices: Option<&[u64; ROWS_PER_WARP]>,
    ) {
        let a = match &mma.a {
            Lhs::Shared(_) => shared_a,
            Lhs::Registers(a) if self.has_any(a) => &self.lines(a, ROWS_PER_WARP, lhs_position),
            Lhs::Registers(_) => &Lines::default(),
        };
        let (c, columns) = (accumulates.then_some(&mma.c[..]), mma.n as usize);
        let is_tainted =
            !a.is_defined() || !b.is_defined() || self.has_any(&mma.c) || self.has_any(&mma.d);
        if let (Variant::Sparse(sparsity), Some(indices)) = (mma.variant, indices) {
            if is_tainted || self.has_any(&[sparsity.metadata]) {
                let mut a = a.clone();
                let b = self.pick(sparsity, indices, &mut a, b);
                self.multiply(&mma.d, &a, &b, c, columns);
            }
        } else if is_tainted {
            self.multiply(&mma.d, a, std::slice::from_ref(b), c, columns);
        }
    }

    pub fn mma_sync(
        &mut self,
        mma: &MmaSync,
        indices: Option<&[u64; ROWS_PER_WARP]>,
        scales: Option<&[ScaleFields; 2]>,
    ) {
        if self.is_empty() {
            return;
        }
        let mut a = self.lines(&mma.a, ROWS_PER_WARP, lhs_position);
        let mut b = match mma.sparsity.zip(indices) {
            Some((sparsity, all)) => {
                self.pick(sparsity, all, &mut a, &self.bytes_of_columns(&mma.b))
            }
            None => vec![self.lines(&mma.b, COLUMNS, rhs_position)],
        };
        if let Some((fields, selectors)) = scales.zip(mma.scales) {
            let [of_a, of_b] = [(0, ROWS_PER_WARP), (1, COLUMNS)].map(|(side, count)| {
                let (it, by) = (fields[side], selectors[side]);
                let chosen = self.get(by.byte_id, 0).mark.or(self.get(by.thread_id, 0).mark);
                let bytes = it.first_byte..it.first_byte + it.count;
                let line = |line| self.of_field(it.data, it.lane(line), bytes.clone()).or(chosen);
                Lines::of((0..count).map(line).collect())
            });
            a.include(0, &of_a);
            b.iter_mut().for_each(|columns| columns.include(0, &of_b));
        }
        self.multiply(&mma.d, &a, &b, Some(&mma.c), COLUMNS);
    }
}
