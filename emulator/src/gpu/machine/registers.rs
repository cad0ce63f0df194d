//! A warp's registers: each slot is one array of 32 lanes.

use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{LANES, Program, Reg};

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
}

#[derive(Clone, PartialEq, Eq)]
pub struct Registers {
    slots: Vec<Slot>,
    /// The registers known to be the same in every lane, by their first slot.
    uniform: Vec<bool>,
}

impl Registers {
    pub fn new(program: &Program) -> Registers {
        let count = program.slots as usize;
        let mut registers =
            Registers { slots: vec![Slot([0; LANES]); count], uniform: vec![true; count] };
        for &(reg, value) in &program.constants {
            registers.fill(reg, WriteMask::ALL, value);
        }
        registers
    }

    #[inline(always)]
    pub fn is_uniform(&self, reg: Reg) -> bool {
        self.uniform[reg.slot()]
    }

    /// The low 32 bits.
    #[inline(always)]
    pub fn words(&self, reg: Reg) -> &Lanes {
        &self.slots[reg.slot()].0
    }

    #[inline(always)]
    pub fn wide(&self, reg: Reg) -> Lanes<u64> {
        let (low, high) = (
            self.words(reg),
            if reg.is_wide() { &self.slots[reg.slot() + 1].0 } else { &[0; LANES] },
        );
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

    /// Fills `regs` with the bytes that a lane has loaded.
    #[inline(always)]
    pub fn set_bytes(&mut self, regs: &[Reg], lane: usize, bytes: &[u8]) {
        for (&reg, word) in regs.iter().zip(bytes.chunks(4)) {
            let word = match word.try_into() {
                Ok(whole) => u32::from_le_bytes(whole),
                Err(_) => word.iter().rfold(0, |word, &byte| (word << 8) | u32::from(byte)),
            };
            self.set(reg, lane, word.into());
        }
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn truths(&self, reg: Reg) -> u32 {
        let words = self.words(reg);
        if self.is_uniform(reg) {
            return if words[0] != 0 { u32::MAX } else { 0 };
        }
        (0..LANES).fold(0, |mask, lane| mask | (u32::from(words[lane] != 0) << lane))
    }

    #[inline(always)]
    pub fn set(&mut self, reg: Reg, lane: usize, value: u64) {
        self.uniform[reg.slot()] = false;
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
        self.uniform[reg.slot()] = mask.is_whole;
    }

    /// For a narrow register.
    #[inline(always)]
    pub fn set_words(&mut self, reg: Reg, mask: WriteMask, words: &Lanes) {
        self.blend(reg.slot(), mask, words);
        self.uniform[reg.slot()] = false;
    }

    #[inline(always)]
    pub fn set_wide(&mut self, reg: Reg, mask: WriteMask, values: &Lanes<u64>) {
        self.set_words(reg, mask, &values.map(|value| value as u32));
        if reg.is_wide() {
            self.blend(reg.slot() + 1, mask, &values.map(|value| (value >> 32) as u32));
        }
    }

    /// Marks a narrow register as uniform if it has turned out to be.
    pub fn notice_uniform(&mut self, reg: Reg) {
        let words = self.words(reg);
        self.uniform[reg.slot()] = *words == [words[0]; LANES];
    }

    #[inline(always)]
    fn blend(&mut self, slot: usize, mask: WriteMask, words: &Lanes) {
        let old = &mut self.slots[slot].0;
        if mask.is_whole {
            *old = *words;
            return;
        }
        for lane in 0..LANES {
            old[lane] = if mask.lanes & (1 << lane) != 0 { words[lane] } else { old[lane] };
        }
    }
}
