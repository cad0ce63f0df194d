//! A warp's registers: each slot is one array of 32 lanes.

use fearless_simd::{Level, dispatch, mask32x16, prelude::*, u32x16};
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Guard, LANES, Program, Reg};

pub type Lanes<T = u32> = [T; LANES];

#[derive(Clone, PartialEq, Eq)]
#[repr(align(64))]
struct Slot(Lanes);

/// The lanes that an instruction writes.
#[derive(Clone, Copy)]
pub struct WriteMask {
    pub lanes: u32,
    /// Whether those are all that have not exited, so that the others need not be kept.
    pub is_whole: bool,
}

impl WriteMask {
    pub const ALL: WriteMask = WriteMask { lanes: u32::MAX, is_whole: true };

    /// The lanes that a write changes.
    #[inline(always)]
    pub fn written(self) -> u32 {
        if self.is_whole { u32::MAX } else { self.lanes }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Registers {
    slots: Vec<Slot>,
    /// For each register, by its first slot, some lanes that are known to hold one value.
    alike: Vec<u32>,
}

impl Registers {
    pub fn zeroed(count: usize) -> Registers {
        Registers { slots: vec![Slot([0; LANES]); count], alike: vec![u32::MAX; count] }
    }

    pub fn new(program: &Program) -> Registers {
        let mut registers = Registers::zeroed(program.slots as usize);
        for &(reg, value) in &program.constants {
            registers.fill(reg, WriteMask::ALL, value);
        }
        registers
    }

    #[inline(always)]
    pub fn is_uniform(&self, reg: Reg) -> bool {
        self.alike(reg) == u32::MAX
    }

    /// Whether `lanes` are known to hold one value, as they often do in a branch of their own.
    #[inline(always)]
    pub fn is_uniform_in(&self, reg: Reg, lanes: u32) -> bool {
        lanes & !self.alike(reg) == 0
    }

    /// Some lanes that are known to hold one value.
    #[inline(always)]
    pub fn alike(&self, reg: Reg) -> u32 {
        self.alike[reg.slot()]
    }

    /// The low 32 bits.
    #[inline(always)]
    pub fn words(&self, reg: Reg) -> &Lanes {
        &self.slots[reg.slot()].0
    }

    /// The high 32 bits.
    #[inline(always)]
    pub fn upper_words(&self, reg: Reg) -> &Lanes {
        if reg.is_wide() { &self.slots[reg.slot() + 1].0 } else { &[0; LANES] }
    }

    /// The slot of the low or the high 32 bits. After the caller's writes, `alike` hold one value.
    #[inline(always)]
    pub fn words_mut(&mut self, reg: Reg, is_upper: bool, alike: u32) -> &mut Lanes {
        self.alike[reg.slot()] = alike;
        &mut self.slots[reg.slot() + usize::from(is_upper)].0
    }

    #[inline(always)]
    pub fn wide(&self, reg: Reg) -> Lanes<u64> {
        let (low, high) = (self.words(reg), self.upper_words(reg));
        let mut values = [0; LANES];
        for lane in 0..LANES {
            values[lane] = u64::from(low[lane]) | (u64::from(high[lane]) << 32);
        }
        values
    }

    #[inline(always)]
    pub fn get(&self, reg: Reg, lane: usize) -> u64 {
        let high = if reg.is_wide() { self.slots[reg.slot() + 1].0[lane] } else { 0 };
        u64::from(self.words(reg)[lane]) | (u64::from(high) << 32)
    }

    /// The bytes that a lane stores from `regs`.
    #[inline(always)]
    pub fn bytes(&self, regs: &[Reg], lane: usize) -> [u8; Transfer::MAX_BYTES] {
        let mut bytes = [0; Transfer::MAX_BYTES];
        for (word, &reg) in bytes.as_chunks_mut().0.iter_mut().zip(regs) {
            *word = self.words(reg)[lane].to_le_bytes();
        }
        bytes
    }

    /// Those of `lanes` that a guard leaves.
    #[inline(always)]
    pub fn guarded(&self, guard: Option<Guard>, lanes: u32) -> u32 {
        match guard {
            Some(Guard { predicate, negated: true }) => lanes & !self.truths(predicate),
            Some(Guard { predicate, .. }) => lanes & self.truths(predicate),
            None => lanes,
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn truths(&self, reg: Reg) -> u32 {
        let words = self.words(reg);
        if self.is_uniform(reg) {
            return if words[0] != 0 { u32::MAX } else { 0 };
        }
        dispatch!(Level::new(), simd => truths(simd, words))
    }

    #[inline(always)]
    pub fn set(&mut self, reg: Reg, lane: usize, value: u64) {
        self.alike[reg.slot()] = 0;
        self.slots[reg.slot()].0[lane] = value as u32;
        if reg.is_wide() {
            self.slots[reg.slot() + 1].0[lane] = (value >> 32) as u32;
        }
    }

    #[inline(always)]
    pub fn fill(&mut self, reg: Reg, mask: WriteMask, value: u64) {
        self.blend(reg.slot(), mask, &[value as u32; LANES]);
        if reg.is_wide() {
            self.blend(reg.slot() + 1, mask, &[(value >> 32) as u32; LANES]);
        }
        self.alike[reg.slot()] = mask.written();
    }

    /// For a narrow register.
    #[inline(always)]
    pub fn set_words(&mut self, reg: Reg, mask: WriteMask, words: &Lanes) {
        self.blend(reg.slot(), mask, words);
        self.alike[reg.slot()] = 0;
    }

    #[inline(always)]
    pub fn set_wide(&mut self, reg: Reg, mask: WriteMask, values: &Lanes<u64>) {
        self.set_words(reg, mask, &values.map(|value| value as u32));
        if reg.is_wide() {
            self.blend(reg.slot() + 1, mask, &values.map(|value| (value >> 32) as u32));
        }
    }

    /// Marks a narrow register as uniform if it has turned out to be.
    #[inline(always)]
    pub fn notice_uniform(&mut self, reg: Reg) {
        let words = self.words(reg);
        if words[0] == words[LANES - 1]
            && !self.is_uniform(reg)
            && words.iter().fold(0, |all, word| all | (word ^ words[0])) == 0
        {
            self.alike[reg.slot()] = u32::MAX;
        }
    }

    #[inline(always)]
    fn blend(&mut self, slot: usize, mask: WriteMask, words: &Lanes) {
        let old = &mut self.slots[slot].0;
        if mask.is_whole {
            *old = *words;
        } else {
            dispatch!(Level::new(), simd => {
                blend(simd, old, mask, [half(simd, words, 0), half(simd, words, 1)])
            })
        }
    }
}

/// Lanes 0 to 15, or 16 to 31.
#[inline(always)]
pub fn half<S: Simd>(simd: S, words: &Lanes, half: usize) -> u32x16<S> {
    u32x16::load_array_ref(simd, &words.as_chunks().0[half])
}

/// The lanes that are not zero.
#[inline(always)]
fn truths<S: Simd>(simd: S, words: &Lanes) -> u32 {
    let (low, high) = (half(simd, words, 0).simd_eq(0), half(simd, words, 1).simd_eq(0));
    !(low.to_bitmask() | (high.to_bitmask() << 16)) as u32
}

#[inline(always)]
pub fn blend<S: Simd>(simd: S, old: &mut Lanes, mask: WriteMask, mut new: [u32x16<S>; 2]) {
    if !mask.is_whole {
        for (at, new) in new.iter_mut().enumerate() {
            let is_written = mask32x16::from_bitmask(simd, (mask.lanes >> (16 * at)).into());
            *new = is_written.select(*new, half(simd, old, at));
        }
    }
    new[0].store_slice(&mut old[..16]);
    new[1].store_slice(&mut old[16..]);
}
