//! Turns a sketch into a program, and runs that.

use tilesim_emulator::{Buffers, Checks, Options, Report, tpu};
use tilesim_isa::target::Chip;
use tilesim_isa::tpu::{
    self as isa, Binary, Buffer, Compute, Function, GridAxis, Instruction, Op, Operand, Parameter,
    Peer, Place, Program, Ref, Size, Slot, Space, Transform,
};
use tilesim_isa::{Site, SiteId, Sites, Target};

use crate::sketch::*;

const MEMORY_REF: Ref = Ref(0);
const BARRIER: Ref = Ref(1 + SEMAPHORES);

pub fn words(space: Space, length: usize) -> Buffer {
    let shape = vec![length as u64];
    Buffer { name: "words".into(), space, shape, element_bits: 32, dtype: None }
}

struct Builder<'s> {
    sketch: &'s Sketch,
    body: Function,
    site: SiteId,
}

impl Builder<'_> {
    fn emit(&mut self, op: Op) {
        self.body.code.push(Instruction { op, site: self.site });
    }

    fn define(&mut self, op: impl FnOnce(Slot) -> Op) -> Slot {
        let slot = Slot(self.body.lanes.len());
        self.body.lanes.push(1);
        self.emit(op(slot));
        slot
    }

    fn compute(&mut self, function: Compute, operands: &[Slot]) -> Slot {
        self.define(|result| Op::Compute { result, function, operands: operands.to_vec() })
    }

    fn constant(&mut self, value: u32) -> Slot {
        self.compute(Compute::Splat(value), &[])
    }

    fn mix(&mut self, register: Slot, value: Slot) -> Slot {
        let factor = self.constant(MIX);
        let product = self.compute(Compute::Binary(Binary::MulInt), &[register, factor]);
        self.compute(Compute::Binary(Binary::AddInt), &[product, value])
    }

    fn place(&mut self, word: usize) -> Place {
        let starts = vec![self.constant(word as u32)];
        Place {
            reference: MEMORY_REF,
            starts,
            sizes: vec![1],
            steps: vec![1],
            manner: Default::default(),
        }
    }

    fn slice(&mut self, start: usize, words: usize) -> Ref {
        let (result, start) = (Ref(self.body.references), self.constant(start as u32));
        self.body.references += 1;
        let transform = Transform::Slice(vec![(start, Size::Static(words as i64))]);
        self.emit(Op::View { result, source: MEMORY_REF, transform });
        result
    }

    fn semaphore(&self, number: usize) -> Ref {
        if number == 0 && self.sketch.has_barrier { BARRIER } else { Ref(1 + number) }
    }

    /// As the frontend does, it exposes what is used on a peer.
    fn peer(&mut self, actor: Option<usize>, used: &[Ref]) -> Peer {
        let Some(actor) = actor else { return Peer::default() };
        self.body.exposed.extend(used);
        let slot = Some(self.constant(actor as u32));
        match self.sketch.layout {
            Layout::Devices => Peer { device: slot, ..Peer::default() },
            Layout::Cores | Layout::Steps => Peer { core: slot, ..Peer::default() },
        }
    }

    /// Returns the slot that now holds the register.
    fn step(&mut self, actor: usize, step: Step, register: Slot) -> Slot {
        let op = match step {
            Step::Load(word) => {
                let place = self.place(word);
                let value = self.define(|result| Op::Load { result, place });
                return self.mix(register, value);
            }
            Step::Read(semaphore) => {
                let semaphore = self.semaphore(semaphore);
                let count = self.define(|result| Op::SemaphoreRead { result, semaphore });
                return self.mix(register, count);
            }
            Step::Store(word) => Op::Store { value: register, place: self.place(word), mask: None },
            Step::Signal { to, semaphore, amount } => {
                let semaphore = self.semaphore(semaphore);
                let peer = self.peer((to != actor).then_some(to), &[semaphore]);
                Op::SemaphoreSignal { semaphore, amount: self.constant(amount as u32), peer }
            }
            Step::Wait { semaphore, amount } => {
                let semaphore = self.semaphore(semaphore);
                Op::SemaphoreWait { semaphore, amount: self.constant(amount as u32) }
            }
            Step::Dma(dma) => Op::DmaStart(Box::new(isa::Dma {
                indirect: None,
                source: self.slice(dma.source, dma.words),
                target: self.slice(dma.target, dma.words),
                semaphore: self.semaphore(dma.landed),
                send_semaphore: dma.sent.map(|sent| self.semaphore(sent)),
                counts_bytes: true,
                peer: self.peer(dma.to, &[MEMORY_REF, self.semaphore(dma.landed)]),
            })),
        };
        self.emit(op);
        register
    }
}

/// Step `n` of actor `a`, both from 0, is at line `100 * (a + 1) + n` of kernel.py.
pub fn program(sketch: &Sketch) -> Program {
    let mut sites = Sites::default();
    let call_site = sites.push(Site::new("kernel.py", 1));
    let barrier = sketch.has_barrier.then_some(BARRIER);
    let body = Function { references: BARRIER.0 + 1, barrier, ..Function::default() };
    let mut builder = Builder { sketch, body, site: call_site };
    let own = builder.define(|result| match sketch.layout {
        Layout::Devices => Op::DeviceId { result },
        Layout::Cores | Layout::Steps => Op::GridIndex { result, axis: 0 },
    });
    for (actor, steps) in sketch.actors.iter().enumerate() {
        let number = builder.constant(actor as u32);
        let equal = isa::Relation { less: false, equal: true, greater: false, unordered: false };
        let condition =
            builder.compute(Compute::Binary(Binary::CompareSigned(equal)), &[own, number]);
        let branch = builder.body.code.len();
        builder.emit(Op::Jump { target: 0 });
        let mut register = builder.constant(initial_register(actor));
        for (at, &step) in steps.iter().chain(&[Step::Store(WORDS + actor)]).enumerate() {
            builder.site = sites.push(Site::new("kernel.py", (100 * (actor + 1) + at) as u32));
            register = builder.step(actor, step, register);
        }
        let target = builder.body.code.len();
        builder.body.code[branch].op = Op::JumpUnless { condition, target };
    }
    // Loads and stores of a memory that two cores share are recorded only if it is exposed.
    if sketch.layout == Layout::Cores && !builder.body.exposed.is_empty() {
        builder.body.exposed.push(MEMORY_REF);
    }
    let memory =
        Parameter::Whole { operand: Operand::Output(0), buffer: words(Space::Smem, MEMORY) };
    let semaphore = |number| Parameter::Scratch(Buffer::semaphore(format!("sem{number}")));
    let axis = GridAxis { size: Some(sketch.actors.len() as u64), parallel: true };
    Program {
        grid: if sketch.layout == Layout::Devices { Vec::new() } else { vec![axis] },
        subcores: None,
        parameters: [memory].into_iter().chain((0..SEMAPHORES).map(semaphore)).collect(),
        body: builder.body,
        aliases: vec![(0, 0)],
        vmem_limit_bytes: None,
        may_leave_signals: sketch.may_leave_signals,
        starts_together: !sketch.has_barrier,
        sites,
        call_site,
    }
}

pub struct Outcome {
    /// It has no verdict if the run did not end.
    pub report: Report,
    pub memory: Vec<u32>,
}

impl Outcome {
    pub fn is_proved(&self) -> bool {
        self.report.verdict.as_ref().is_some_and(|verdict| verdict.deterministic)
    }
}

/// `program` has the sketch's operands.
pub fn run(sketch: &Sketch, program: &Program, seed: u64) -> Outcome {
    let name = if sketch.layout == Layout::Cores { "tpu-v4" } else { "tpu-v5e" };
    let target = Target::ALL.iter().find(|target| target.name == name).unwrap();
    let Chip::Tpu(chip) = target.chip else { unreachable!() };
    let mut bytes: Vec<_> =
        sketch.initial_memory().into_iter().flat_map(u32::to_le_bytes).collect();
    let outputs = bytes.chunks_mut(4 * MEMORY).collect();
    let buffers = Buffers { inputs: vec![&[]; sketch.devices()], outputs };
    let (mut options, mut report) = (Options::default(), Report::default());
    (options.checks, options.seed) = (Checks::Warn, seed);
    let result =
        tpu::run(program, chip, 0..sketch.devices() as u32, buffers, &options, &mut report);
    assert_eq!(result.is_ok(), report.verdict.is_some());
    let memory = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    Outcome { report, memory }
}
