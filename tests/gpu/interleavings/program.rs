//! A program of a few threads, in the terms of the memory model.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scope {
    Cta,
    Cluster,
    Gpu,
    Sys,
}

/// Where a thread runs. Each number counts within the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub cluster: u32,
    pub block: u32,
    pub warp: u32,
    pub lane: u32,
}

impl Place {
    /// The narrowest scope that includes both.
    pub fn scope_with(self, other: Place) -> Scope {
        match (self.cluster == other.cluster, self.block == other.block) {
            (true, true) => Scope::Cta,
            (true, false) => Scope::Cluster,
            (false, _) => Scope::Gpu,
        }
    }

    pub fn shares_warp_with(self, other: Place) -> bool {
        self.scope_with(other) == Scope::Cta && self.warp == other.warp
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Semantics {
    Weak,
    Volatile,
    Relaxed(Scope),
    Acquire(Scope),
    Release(Scope),
    AcqRel(Scope),
    Sc(Scope),
}

impl Semantics {
    /// Only strong operations have one. A volatile one is relaxed at system scope (8.4.2).
    pub fn scope(self) -> Option<Scope> {
        use Semantics::*;
        match self {
            Weak => None,
            Volatile => Some(Scope::Sys),
            Relaxed(it) | Acquire(it) | Release(it) | AcqRel(it) | Sc(it) => Some(it),
        }
    }

    pub fn acquires(self) -> bool {
        matches!(self, Semantics::Acquire(_) | Semantics::AcqRel(_) | Semantics::Sc(_))
    }

    pub fn releases(self) -> bool {
        matches!(self, Semantics::Release(_) | Semantics::AcqRel(_) | Semantics::Sc(_))
    }
}

/// Four bytes that start as 0. No two words of a program have one index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Word {
    Global(usize),
    /// In the block of the thread `home`.
    Shared {
        index: usize,
        home: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Load,
    Store(u32),
    /// Takes the maximum, as `Red` does.
    Atom(u32),
    Red(u32),
    /// Loads until the word is at least this.
    Poll(u32),
    /// Likewise, with an `atom` that writes back what it read.
    AtomicPoll(u32),
}

/// A phase of a barrier takes all the program's arrivals that name it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Barrier {
    Warp(usize),
    Named(usize),
    /// In the block of the thread `home`.
    Memory {
        index: usize,
        home: usize,
    },
    Cluster(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Phase(pub Barrier, pub usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Memory(Access, Word),
    Fence,
    Arrive(Phase),
    Wait(Phase),
    /// An arrival and a wait in one instruction.
    Sync(Phase),
}

/// One instruction. Only a barrier's has several threads.
#[derive(Clone, Debug)]
pub struct Step {
    pub threads: Vec<usize>,
    pub operation: Operation,
    pub semantics: Semantics,
}

impl Step {
    pub fn new(thread: usize, operation: Operation, semantics: Semantics) -> Step {
        Step { threads: vec![thread], operation, semantics }
    }
}

pub struct Program {
    pub places: Vec<Place>,
    /// In an order that the threads could take.
    pub steps: Vec<Step>,
}

impl Program {
    /// The threads that arrive in a phase.
    pub fn members(&self, phase: Phase) -> impl Iterator<Item = usize> {
        let arrivals = [Operation::Arrive(phase), Operation::Sync(phase)];
        let steps = self.steps.iter().filter(move |step| arrivals.contains(&step.operation));
        steps.flat_map(|step| step.threads.iter().copied())
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (thread, place) in self.places.iter().enumerate() {
            writeln!(f, "thread {thread}: {place:?}")?;
        }
        for Step { threads, operation, semantics } in &self.steps {
            writeln!(f, "{threads:?} {operation:?} {semantics:?}")?;
        }
        Ok(())
    }
}
