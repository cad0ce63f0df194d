//! A small program, as both the emulator and the search get it.

/// The words of a device's memory that a program may use. Each actor's register is stored after them.
pub const WORDS: usize = 6;
pub const MEMORY: usize = WORDS + 3;
/// An actor's semaphores. The first is its barrier semaphore, if the program has one.
pub const SEMAPHORES: usize = 4;
pub const WORD_BYTES: i32 = 4;

/// What the actors are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Devices,
    /// The two cores of a device, which share its memory.
    Cores,
    /// The steps of a parallel axis. They share a memory, and any core may run any of them.
    Steps,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Mixes a word into the register.
    Load(usize),
    /// Stores the register.
    Store(usize),
    Signal {
        to: usize,
        semaphore: usize,
        amount: i32,
    },
    Wait {
        semaphore: usize,
        amount: i32,
    },
    /// Mixes a semaphore's count into the register.
    Read(usize),
    Dma(Dma),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dma {
    /// Absent for a local DMA.
    pub to: Option<usize>,
    pub source: usize,
    pub target: usize,
    pub words: usize,
    pub landed: usize,
    pub sent: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Sketch {
    pub layout: Layout,
    pub actors: Vec<Vec<Step>>,
    /// With one, the devices do not meet before they start.
    pub has_barrier: bool,
    pub may_leave_signals: bool,
}

impl Sketch {
    pub fn new(layout: Layout, actors: &[&[Step]]) -> Sketch {
        let actors = actors.iter().map(|steps| steps.to_vec()).collect();
        Sketch { layout, actors, has_barrier: false, may_leave_signals: false }
    }

    pub fn devices(&self) -> usize {
        if self.layout == Layout::Devices { self.actors.len() } else { 1 }
    }

    pub fn device_of(&self, actor: usize) -> usize {
        actor % self.devices()
    }

    /// One device's memory after the other's.
    pub fn initial_memory(&self) -> Vec<u32> {
        (0..self.devices() * MEMORY).map(|word| 1000 + word as u32).collect()
    }
}

pub fn initial_register(actor: usize) -> u32 {
    actor as u32 + 1
}

/// A register is multiplied by this before a value is added to it.
pub const MIX: u32 = 31;
