//! A device's memories. Every read and write passes through [`Memory::admit`].

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use tilesim_isa::number::low_mask;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Buffer, Operand, Space};

use super::check::{Checker, Transfer};
use super::view::{Pieces, View};
use crate::{Access, AccessKind, Buffers, Fault, Kind, Proxy, Stop};

/// What unwritten memory holds: a NaN in every float format that has one, and -1 as an integer.
const POISON: u8 = 0xff;

/// The most host memory that a core's scratch in HBM, or one function's tiles, may take.
pub(super) const HOST_LIMIT_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct AllocationId(pub usize);

enum Storage<'a> {
    /// A kernel that writes to an input gets a copy, and the caller's array stays as it was.
    Private(Cow<'a, [u8]>),
    Output(&'a mut [u8]),
}

struct Allocation<'a> {
    name: String,
    storage: Storage<'a>,
    /// The core and the memory whose capacity it counts against. Operands have none.
    home: Option<(u32, Space)>,
}

impl<'a> Allocation<'a> {
    fn new(name: &str, storage: Storage<'a>) -> Self {
        Allocation { name: name.to_owned(), storage, home: None }
    }

    fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Private(bytes) => bytes,
            Storage::Output(bytes) => bytes,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Private(bytes) => bytes.to_mut(),
            Storage::Output(bytes) => bytes,
        }
    }
}

pub(super) struct Memory<'a> {
    chip: &'a Tpu,
    /// The outputs, the inputs, and then whatever was allocated.
    allocations: Vec<Allocation<'a>>,
    inputs: Vec<AllocationId>,
    released: Vec<AllocationId>,
    /// Bytes by core and memory.
    in_use: FxHashMap<(u32, Space), u64>,
    /// Absent if checks are off.
    pub checker: Option<Checker<'a>>,
}

impl<'a> Memory<'a> {
    pub fn new<'b: 'a>(chip: &'a Tpu, buffers: Buffers<'b>, aliases: &[(usize, usize)]) -> Self {
        let mut allocations = Vec::new();
        for (output, bytes) in buffers.outputs.into_iter().enumerate() {
            if !aliases.iter().any(|pair| pair.1 == output) {
                bytes.fill(POISON);
            }
            allocations.push(Allocation::new("", Storage::Output(bytes)));
        }
        let mut inputs = Vec::new();
        for (input, bytes) in buffers.inputs.into_iter().enumerate() {
            let alias = aliases.iter().find(|pair| pair.0 == input);
            inputs.push(AllocationId(alias.map_or(allocations.len(), |pair| pair.1)));
            allocations.push(Allocation::new("", Storage::Private(bytes.into())));
        }
        Memory {
            chip,
            allocations,
            inputs,
            released: Vec::new(),
            in_use: FxHashMap::default(),
            checker: None,
        }
    }

    /// Tells the checker, if there is one.
    #[inline]
    pub fn check(&mut self, event: impl FnOnce(&mut Checker<'a>)) {
        if let Some(checker) = &mut self.checker {
            event(checker);
        }
    }

    /// Ends the run if the checker has found a reason to.
    #[inline]
    pub fn verdict(&mut self) -> Result<(), Stop> {
        self.checker.as_mut().map_or(Ok(()), Checker::verdict)
    }

    pub fn check_dma(&mut self, transfer: &Transfer) {
        let Some(checker) = &mut self.checker else { return };
        checker.start_dma(transfer, || {
            let [new, old] = [transfer.source, transfer.target].map(|view| {
                let mut lanes = vec![0; view.elements() as usize];
                gather(self.allocations[view.allocation.0].bytes(), view, &mut lanes);
                lanes
            });
            new.iter().zip(old).map(|(&new, old)| new != old).collect()
        });
    }

    /// An operand in HBM as an array of `shape`, which reports will call by `buffer`'s name.
    pub fn operand(&mut self, operand: Operand, buffer: &Buffer, shape: &[u64]) -> View {
        let id = match operand {
            Operand::Input(input) => self.inputs[input],
            Operand::Output(output) => AllocationId(output),
        };
        self.allocations[id.0].name.clone_from(&buffer.name);
        View::tiled(id, shape, buffer.element_bits)
    }

    /// Semaphores start at zero, and everything else poisoned.
    pub fn allocate(&mut self, core: u32, buffer: &Buffer) -> Result<View, Fault> {
        let Buffer { name, space, shape, element_bits } = buffer;
        let (capacity, holder) = match space {
            Space::Vmem => (self.chip.vmem_bytes, "a core has"),
            Space::Smem => (self.chip.smem_bytes, "a core has"),
            Space::Hbm | Space::Semaphore => (HOST_LIMIT_BYTES, "tilesim allows"),
        };
        let (bytes, in_use) = (buffer.bytes(), self.in_use.entry((core, *space)).or_default());
        if bytes > capacity - *in_use {
            let message = format!(
                "`{name}` needs {bytes} bytes of {space}, but {holder} {capacity}, \
                 of which {in_use} are in use"
            );
            return Err(Fault::new(Kind::ResourceLimit, message).in_buffer(name, None));
        }
        *in_use += bytes;
        let fill = if *space == Space::Semaphore { 0 } else { POISON };
        let storage = Storage::Private(vec![fill; bytes as usize].into());
        let allocation = Allocation { name: name.clone(), storage, home: Some((core, *space)) };
        let id = self.released.pop().unwrap_or(AllocationId(self.allocations.len()));
        match self.allocations.get_mut(id.0) {
            Some(reused) => *reused = allocation,
            None => self.allocations.push(allocation),
        }
        let view = match space {
            Space::Hbm | Space::Vmem => View::tiled(id, shape, *element_bits),
            Space::Smem | Space::Semaphore => View::dense(id, shape, *element_bits),
        };
        self.check(|checker| checker.allocate(&view, buffer));
        Ok(view)
    }

    pub fn release(&mut self, view: &View) {
        let allocation = &mut self.allocations[view.allocation.0];
        if let Some(in_use) = allocation.home.and_then(|home| self.in_use.get_mut(&home)) {
            *in_use -= allocation.bytes().len() as u64;
        }
        allocation.storage = Storage::Private(Cow::Borrowed(&[]));
        self.released.push(view.allocation);
    }

    /// Makes a whole allocation unwritten again.
    pub fn poison(&mut self, view: &View) {
        self.allocations[view.allocation.0].bytes_mut().fill(POISON);
        self.check(|checker| checker.forget(view));
    }

    /// Overwrites the elements of `view` with values that nobody wrote.
    pub fn write_poison(&mut self, access: Access, view: &View) -> Result<(), Fault> {
        self.admit(access, AccessKind::Write, view, None)?;
        let lanes = vec![u32::from_le_bytes([POISON; 4]); view.elements() as usize];
        scatter(self.allocations[view.allocation.0].bytes_mut(), view, &lanes, None);
        Ok(())
    }

    pub fn name(&self, view: &View) -> &str {
        &self.allocations[view.allocation.0].name
    }

    /// Refuses a view that reaches out of bounds. `what` is what was being done with it.
    pub fn check_bounds(
        &self,
        view: &View,
        mask: Option<&[u32]>,
        what: std::fmt::Arguments,
    ) -> Result<(), Fault> {
        let Some(index) = view.stray_element(mask) else { return Ok(()) };
        let (name, region, bounds) = (self.name(view), view.region(), view.bounds());
        let message = format!("{what} of `{name}{region}`, outside the bounds {bounds}");
        let help = "clamp the index or shorten the slice, even if the extra data is never used";
        Err(Fault::new(Kind::OutOfBounds, message).in_buffer(name, Some(index)).with_help(help))
    }

    /// The one gate for accesses: who touches which elements, how, and from which line.
    fn admit(
        &mut self,
        access: Access,
        kind: AccessKind,
        view: &View,
        mask: Option<&[u32]>,
    ) -> Result<(), Fault> {
        let route = if access.proxy == Proxy::Async { "a DMA's" } else { "a" };
        self.check_bounds(view, mask, format_args!("{route} {kind}"))
    }

    /// Reads the encoding of each element into a lane.
    pub fn read(&mut self, access: Access, view: &View, lanes: &mut [u32]) -> Result<(), Fault> {
        self.admit(access, AccessKind::Read, view, None)?;
        gather(self.allocations[view.allocation.0].bytes(), view, lanes);
        Ok(())
    }

    /// Writes the low bits of each lane that `mask` enables.
    pub fn write(
        &mut self,
        access: Access,
        view: &View,
        lanes: &[u32],
        mask: Option<&[u32]>,
    ) -> Result<(), Fault> {
        self.admit(access, AccessKind::Write, view, mask)?;
        scatter(self.allocations[view.allocation.0].bytes_mut(), view, lanes, mask);
        Ok(())
    }

    /// Copies between views of one shape and element width.
    pub fn copy(&mut self, access: Access, source: &View, target: &View) -> Result<(), Fault> {
        self.admit(access, AccessKind::Read, source, None)?;
        self.admit(access, AccessKind::Write, target, None)?;
        let (from, to) = (source.allocation.0, target.allocation.0);
        let by_rows = source.has_plain_rows()
            && target.has_plain_rows()
            && source.columns() == target.columns();
        match self.allocations.get_disjoint_mut([from, to]) {
            Ok([from, to]) if by_rows => {
                let (from, to) = (from.bytes(), to.bytes_mut());
                for (read, written) in source.row_bytes().zip(target.row_bytes()) {
                    to[written].copy_from_slice(&from[read]);
                }
            }
            _ => {
                let mut lanes = vec![0; source.elements() as usize];
                gather(self.allocations[from].bytes(), source, &mut lanes);
                scatter(self.allocations[to].bytes_mut(), target, &lanes, None);
            }
        }
        Ok(())
    }

    /// Changes a semaphore's count, and returns the one that it had. This is no access to data.
    pub fn update_count(
        &mut self,
        semaphore: &View,
        change: impl FnOnce(i64) -> i64,
    ) -> Result<i64, Fault> {
        self.check_bounds(semaphore, None, format_args!("a use"))?;
        let (counts, _) = self.allocations[semaphore.allocation.0].bytes_mut().as_chunks_mut();
        let start = semaphore.rows().next().unwrap_or_default();
        let count = &mut counts[start as usize / Buffer::SEMAPHORE_BITS as usize];
        let old = i64::from_le_bytes(*count);
        *count = change(old).to_le_bytes();
        Ok(old)
    }
}

fn gather(bytes: &[u8], view: &View, lanes: &mut [u32]) {
    fn widen<const N: usize>(row: &[u8], lanes: &mut [u32], read: impl Fn([u8; N]) -> u32) {
        lanes.iter_mut().zip(row.as_chunks().0).for_each(|(lane, &bytes)| *lane = read(bytes));
    }
    let rows = lanes.chunks_exact_mut(view.columns().max(1));
    if view.has_plain_rows() {
        for (lanes, row) in rows.zip(view.row_bytes()) {
            match view.element_bits {
                8 => widen(&bytes[row], lanes, |[byte]| byte.into()),
                16 => widen(&bytes[row], lanes, |pair| u16::from_le_bytes(pair).into()),
                _ => widen(&bytes[row], lanes, u32::from_le_bytes),
            }
        }
        return;
    }
    let fields = Fields::of(view);
    for (lanes, start) in rows.zip(view.rows()) {
        for (column, lane) in lanes.iter_mut().enumerate() {
            *lane = 0;
            fields.for_each(start, column, |byte, shift, lane_shift| {
                *lane |= u32::from((bytes[byte] >> shift) & fields.mask) << lane_shift;
            });
        }
    }
}

fn scatter(bytes: &mut [u8], view: &View, lanes: &[u32], mask: Option<&[u32]>) {
    fn narrow<const N: usize>(row: &mut [u8], lanes: &[u32], write: impl Fn(u32) -> [u8; N]) {
        row.as_chunks_mut().0.iter_mut().zip(lanes).for_each(|(bytes, &lane)| *bytes = write(lane));
    }
    let columns = view.columns().max(1);
    let rows = lanes.chunks_exact(columns);
    if view.has_plain_rows() && mask.is_none() {
        for (lanes, row) in rows.zip(view.row_bytes()) {
            match view.element_bits {
                8 => narrow(&mut bytes[row], lanes, |lane| [lane as u8]),
                16 => narrow(&mut bytes[row], lanes, |lane| (lane as u16).to_le_bytes()),
                _ => narrow(&mut bytes[row], lanes, u32::to_le_bytes),
            }
        }
        return;
    }
    let fields = Fields::of(view);
    for (row, (lanes, start)) in rows.zip(view.rows()).enumerate() {
        for (column, lane) in lanes.iter().enumerate() {
            if mask.is_none_or(|mask| mask[row * columns + column] != 0) {
                fields.for_each(start, column, |byte, shift, lane_shift| {
                    bytes[byte] &= !(fields.mask << shift);
                    bytes[byte] |= ((lane >> lane_shift) as u8 & fields.mask) << shift;
                });
            }
        }
    }
}

/// Any element as fields of at most a byte each.
struct Fields {
    pieces: Pieces,
    piece_bits: u32,
    column_stride: i64,
    mask: u8,
}

impl Fields {
    fn of(view: &View) -> Fields {
        let pieces = view.pieces.unwrap_or(Pieces { count: 1, stride: 0 });
        let piece_bits = view.element_bits / pieces.count;
        let mask = low_mask(piece_bits) as u8;
        Fields { pieces, piece_bits, column_stride: view.column_stride(), mask }
    }

    /// Gives each field's byte, its shift in that byte, and its shift in the lane.
    #[inline]
    fn for_each(&self, row_start: i64, column: usize, mut visit: impl FnMut(usize, u32, u32)) {
        let element = row_start.wrapping_add(self.column_stride.wrapping_mul(column as i64));
        for piece in 0..self.pieces.count {
            let bit = (element + i64::from(piece) * self.pieces.stride) as usize;
            for byte in 0..self.piece_bits.div_ceil(8) {
                visit(bit / 8 + byte as usize, bit as u32 % 8, piece * self.piece_bits + 8 * byte);
            }
        }
    }
}
