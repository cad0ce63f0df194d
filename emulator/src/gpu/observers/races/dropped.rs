//! A race on a value that decides nothing is no fault: Triton's spare warps load elements and drop them.
//!
//! The write may come long after the load, so the value cannot be followed as it goes. Instead each
//! warp notes which lanes have executed what, and a racing load stays a suspect until some lane that
//! could hold its value has stored it, or has used it for an address, a branch or an MMA.

use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::memory::MemoryOp;
use tilesim_isa::gpu::{Op, Program, Reg, Window};

use super::conflict::{Conflict, Found, Place};
use super::dataflow;
use crate::gpu::machine::Registers;

/// The instructions that are noted: all but plain arithmetic.
#[derive(Default)]
pub struct Noted {
    /// By instruction, how many come before it.
    places: Vec<u32>,
    count: usize,
}

impl Noted {
    pub fn new(program: &Program) -> Noted {
        let mut count = 0;
        let places = program.instructions.iter().map(|instruction| {
            let is_noted = !matches!(instruction.op, Op::Alu { op, .. } if !op.chooses());
            count += u32::from(is_noted);
            count - u32::from(is_noted)
        });
        Noted { places: places.collect(), count: count as usize }
    }
}

/// A load that races, and the lanes in which it does.
struct Suspect {
    conflict: Conflict,
    warp: u32,
    /// Whether the load is the later of the two accesses.
    is_later: bool,
    lanes: u32,
    /// The time of its warp's earliest such load.
    since: u32,
}

#[derive(Default)]
pub struct Suspects {
    /// For each warp and each noted instruction: the lanes that have executed it and the warp's time
    /// when any last did, or for a choice the lanes in which each alternative has counted.
    notes: Vec<[u32; 2]>,
    suspects: Vec<Suspect>,
    /// Rounds since the latest new one.
    rounds: u64,
    /// Whether values have passed between branches, where they are not followed.
    pub has_lost_track: bool,
}

impl Suspects {
    pub fn new(noted: &Noted, warps: u32) -> Suspects {
        Suspects { notes: vec![[0; 2]; noted.count * warps as usize], ..Suspects::default() }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.notes[..]) + size_of_val(&self.suspects[..])
    }

    #[inline]
    pub fn executed(&mut self, noted: &Noted, warp: u32, pc: usize, lanes: u32, time: u32) {
        let note = &mut self.notes[warp as usize * noted.count + noted.places[pc] as usize];
        *note = [note[0] | lanes, time];
    }

    #[inline]
    pub fn chosen(
        &mut self,
        noted: &Noted,
        (warp, pc, lanes): (u32, usize, u32),
        op: AluOp,
        src: [Reg; 3],
        registers: &Registers,
    ) {
        let first = registers.truths(src[0]);
        let counts = match op {
            AluOp::Int(IntOp::And, _) => [registers.truths(src[1]), first],
            AluOp::Int(..) => [!registers.truths(src[1]), !first],
            _ => [first, !first],
        };
        let note = &mut self.notes[warp as usize * noted.count + noted.places[pc] as usize];
        *note = [0, 1].map(|at| note[at] | (counts[at] & lanes));
    }

    pub fn add(&mut self, conflict: Conflict, is_later: bool, lanes: u32, since: u32) {
        let warp = conflict.side(is_later).warp;
        let is_same = |it: &&mut Suspect| {
            (it.conflict.key(), it.warp, it.is_later) == (conflict.key(), warp, is_later)
        };
        match self.suspects.iter_mut().find(is_same) {
            Some(same) => (same.lanes, same.since) = (same.lanes | lanes, same.since.min(since)),
            None => {
                self.suspects.push(Suspect { conflict, warp, is_later, lanes, since });
                self.rounds = 0;
            }
        }
    }

    /// Comes after each round, and looks less and less often.
    #[inline]
    pub fn review(&mut self, program: &Program, noted: &Noted, found: &mut Found) {
        self.rounds += 1;
        if self.rounds.is_power_of_two() {
            self.convict(program, noted, found);
        }
    }

    /// Reports those whose values have been used.
    pub fn convict(&mut self, program: &Program, noted: &Noted, found: &mut Found) {
        self.suspects.retain(|&Suspect { conflict, warp, is_later, lanes, since }| {
            let note =
                |pc: usize| self.notes[warp as usize * noted.count + noted.places[pc] as usize];
            let is_used = |pc, holders: Option<u32>| {
                holders.is_none_or(|holders| note(pc)[0] & holders != 0 && note(pc)[1] >= since)
            };
            let site = conflict.side(is_later).site;
            // The line may also load a parameter, or from another memory.
            let windows: &[Window] = match conflict.place {
                Place::Global { .. } => &[Window::GLOBAL, Window::CONSTANT],
                _ => &[Window::OWN_SHARED, Window::PEER_SHARED],
            };
            let mut loads = program.instructions.iter().enumerate().filter(|&(pc, instruction)| {
                let is_load = matches!(
                    &instruction.op,
                    Op::Memory(MemoryOp::Load { address, .. } | MemoryOp::LoadMatrix { address, .. })
                        if windows.iter().any(|&it| address.window.contains(it))
                );
                instruction.site == site && is_load && note(pc)[0] != 0 && note(pc)[1] >= since
            });
            let matters = self.has_lost_track || found.has(&conflict)
                || loads.any(|(pc, _)| {
                    dataflow::follow(program, pc, lanes & note(pc)[0], note, is_used)
                });
            if matters {
                found.add(conflict);
            }
            !matters
        });
    }
}
