//! A program of a few threads, each with one register that carries what it has read.

use std::fmt;

pub const THREADS: usize = 4;
pub const WORDS: usize = 16;
pub const MBARRIERS: usize = 3;
pub const NAMED_BARRIERS: usize = 3;
/// Words are this far apart, and a bulk copy moves so many bytes.
pub const STRIDE: u32 = 16;
/// What word 0 holds at the start. The others hold 0.
pub const INPUT: u32 = 5;
/// A poll that counts its tries stops counting here.
pub const MOST_TRIES: u32 = 2;
/// By thread. Their sum depends on the order.
pub const FLOATS: [f32; THREADS] = [1e8, 1.0, -1e8, 3.0];

/// Where a thread runs. Each number counts within the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub cluster: u32,
    pub block: u32,
    pub warp: u32,
    pub lane: u32,
}

/// How many of a [`Place`]'s numbers two threads have in common, at least.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Cluster = 1,
    Block,
    Warp,
}

/// A bit for each.
pub type Threads = u8;

pub fn members(threads: Threads) -> impl Iterator<Item = usize> {
    (0..THREADS).filter(move |thread| threads >> thread & 1 == 1)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Constant(u32),
    Register,
    /// The thread's number, from 1.
    Own,
    /// The thread's one of [`FLOATS`].
    OwnFloat,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Test {
    Is(u32),
    IsNot(u32),
    AtLeast(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    Add,
    AddFloat,
    Max,
    Or,
    Exchange,
    /// If the word holds this.
    Swap(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strength {
    Weak,
    Relaxed,
    /// Acquires if it reads and releases if it writes, for the whole GPU.
    Ordered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Load,
    Store(Value),
    Atom(Update, Value),
    /// Leaves the register alone.
    Reduce(Update, Value),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    pub action: Action,
    pub strength: Strength,
    /// Even. The next word has the same home.
    pub word: usize,
    /// Whether the register's lowest bit is added to `word`.
    pub is_indexed: bool,
}

/// What a poll does after a try that fails.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    Nothing,
    /// The register gets the count in the end.
    Count,
    /// Stores 1 in this word.
    Store(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Parity(u8),
    /// The state that the thread's last arrival in its own block gave.
    OfArrival,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Memory(Access),
    Poll(Access, Test, Retry),
    /// Stores the register where nobody else looks.
    Keep,
    Exit,
    WarpSync,
    /// With no count of warps, it is for all that have not exited.
    Named {
        id: usize,
        warps: Option<u8>,
        waits: bool,
    },
    ClusterArrive,
    ClusterWait,
    /// With a count of 0, it only expects the bytes.
    Arrive {
        mbarrier: usize,
        count: u8,
        bytes: u32,
    },
    Wait(usize, Phase),
    /// Tests once, into the register.
    TestWait(usize, Phase),
    /// A bulk copy into shared memory.
    Fetch {
        from: usize,
        to: usize,
        mbarrier: usize,
    },
    /// A bulk copy out of shared memory.
    Export {
        from: usize,
        to: usize,
    },
    AwaitExports,
    /// A `cp.async`.
    AsyncCopy {
        from: usize,
        to: usize,
    },
    AwaitCopies,
    /// Arrives once the thread's earlier `cp.async`s are complete.
    ArriveAfterCopies(usize),
}

impl Operation {
    pub fn takes_whole_warp(self) -> bool {
        use Operation::*;
        matches!(self, WarpSync | Named { .. } | ClusterArrive | ClusterWait)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub threads: Threads,
    /// A thread skips the step unless its register passes.
    pub guard: Option<Test>,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug)]
pub struct Mbarrier {
    /// A thread of its block.
    pub home: usize,
    pub count: u8,
}

#[derive(Clone, Debug, Default)]
pub struct Program {
    pub places: Vec<Place>,
    /// For each pair of words in shared memory, a thread of its block.
    pub homes: [Option<usize>; WORDS / 2],
    pub mbarriers: Vec<Mbarrier>,
    /// Each thread takes its own in this order.
    pub steps: Vec<Step>,
}

impl Program {
    pub fn everyone(&self) -> Threads {
        (1 << self.places.len()) - 1
    }

    /// The threads that share a warp, a block or a cluster with `thread`, itself included.
    pub fn around(&self, thread: usize, level: Level) -> Threads {
        let numbers = |it: Place| [it.cluster, it.block, it.warp];
        let (own, depth) = (numbers(self.places[thread]), level as usize);
        let is_near = |&other: &usize| numbers(self.places[other])[..depth] == own[..depth];
        (0..self.places.len()).filter(is_near).map(|other| 1 << other).sum()
    }

    /// Whether a thread may read its register, from the step `start` on, before it assigns it.
    pub fn uses_register(&self, thread: usize, start: usize) -> bool {
        use Action::*;
        let own = self.steps[start..].iter().filter(|step| step.threads >> thread & 1 == 1);
        for Step { guard, operation, .. } in own {
            match *operation {
                _ if guard.is_some() => return true,
                Operation::Keep => return true,
                Operation::Memory(access) | Operation::Poll(access, ..) => match access.action {
                    _ if access.is_indexed => return true,
                    Store(Value::Register)
                    | Atom(_, Value::Register)
                    | Reduce(_, Value::Register) => return true,
                    Load | Atom(..) => return false,
                    Store(_) | Reduce(..) => {}
                },
                Operation::TestWait(..) | Operation::Exit => return false,
                _ => {}
            }
        }
        false
    }

    pub fn extent(&self, part: fn(&Place) -> u32) -> u32 {
        self.places.iter().map(part).max().unwrap() + 1
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (thread, place) in self.places.iter().enumerate() {
            writeln!(f, "thread {thread}: {place:?}")?;
        }
        writeln!(f, "homes: {:?}\n{:?}", self.homes, self.mbarriers)?;
        for Step { threads, guard, operation } in &self.steps {
            let guard = guard.map_or(String::new(), |test| format!(" if {test:?}"));
            writeln!(f, "{:?} {operation:?}{guard}", Vec::from_iter(members(*threads)))?;
        }
        Ok(())
    }
}
