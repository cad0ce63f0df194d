//! Writes a program as a PTX module, with the launch that puts its threads in their places.

use tilesim::{Launch, Param, PtxCall};

use super::program::{Access, Barrier, Operation, Phase, Place, Program, Semantics, Step, Word};

/// In each of the two buffers: the global words, and a word for each step's loaded value.
pub const WORDS: usize = 128;
const MEET: &str = "barrier.cluster.arrive; barrier.cluster.wait;";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// The steps in their order, each skipped by the other threads, so that lanes reconverge.
    InOrder,
    /// A branch for each thread.
    Branches,
}

pub struct Module<'a> {
    pub program: &'a Program,
    pub layout: Layout,
}

impl Module<'_> {
    pub fn launch(&self) -> Launch {
        let buffer = |name| Param::buffer(name, "uint32".parse().unwrap(), &[WORDS as _]);
        let (blocks, threads) = (self.extent(|it| it.block), 32 * self.extent(|it| it.warp));
        let grid = blocks * self.extent(|it| it.cluster);
        let params = vec![buffer("words"), buffer("loaded")];
        let mut call = PtxCall::new("drawn", &[grid], &[threads], params);
        call.cluster = Some(vec![blocks]);
        Launch::of_ptx("h100".parse().unwrap(), self.text(), call)
    }

    pub fn text(&self) -> String {
        let Program { places, steps } = self.program;
        let mut lines = vec![
            ".version 8.7\n.target sm_90a\n.address_size 64".to_owned(),
            ".visible .entry drawn(.param .u64 p_words, .param .u64 p_loaded) {".into(),
            format!(".shared .align 8 .b32 cells[{WORDS}]; .shared .align 8 .b64 bars[16];"),
            ".reg .pred p, is<4>; .reg .b32 me, v, far; .reg .b64 words, loaded;".into(),
            "ld.param.u64 words, [p_words]; ld.param.u64 loaded, [p_loaded];".into(),
            "mov.u32 me, %tid.x; setp.eq.u32 p, me, 0;".into(),
        ];
        lines.extend(self.initialization());
        lines.push(format!("{MEET} mov.u32 v, %ctaid.x; mad.lo.u32 me, v, 1000, me;"));
        for (thread, place) in places.iter().enumerate() {
            let block = place.cluster * self.extent(|it| it.block) + place.block;
            let number = 1000 * block + 32 * place.warp + place.lane;
            lines.push(format!("setp.eq.u32 is{thread}, me, {number};"));
        }
        let threads = Vec::from_iter(0..places.len());
        lines.push(format!("{} @!p ret;", is_among(&threads)));
        if self.layout == Layout::InOrder {
            for (at, step) in steps.iter().enumerate() {
                let (test, text) = (is_among(&step.threads), self.step(at, step.threads[0]));
                lines.push(format!("{test} @!p bra SKIP{at}; {text} SKIP{at}:"));
            }
        } else {
            for thread in threads {
                lines.push(format!("@!is{thread} bra SKIP{thread};"));
                let own = (0..steps.len()).filter(|&at| steps[at].threads.contains(&thread));
                lines.extend(own.map(|at| self.step(at, thread)));
                lines.push(format!("SKIP{thread}:"));
            }
        }
        // A block must outlive its peers' accesses to its shared memory.
        lines.push(format!("{MEET} ret;\n}}\n"));
        lines.join("\n")
    }

    fn extent(&self, part: fn(&Place) -> u32) -> u32 {
        self.program.places.iter().map(part).max().unwrap() + 1
    }

    /// Every block prepares every shared word and mbarrier.
    fn initialization(&self) -> Vec<String> {
        let line = |step: &Step| match step.operation {
            Operation::Memory(_, Word::Shared { index, .. }) => {
                Some(format!("@p st.shared.u32 [cells+{}], 0;", 4 * index))
            }
            Operation::Arrive(phase @ Phase(Barrier::Memory { index, .. }, _)) => {
                let count = self.program.members(phase).count();
                Some(format!("@p mbarrier.init.shared.b64 [bars+{}], {count};", 8 * index))
            }
            _ => None,
        };
        let mut lines = Vec::from_iter(self.program.steps.iter().filter_map(line));
        lines.sort();
        lines.dedup();
        lines
    }

    /// What comes before the instruction, its state space and its address.
    fn shared(&self, thread: usize, home: usize, array: &str, offset: usize) -> [String; 3] {
        let [own, home] = [thread, home].map(|it| self.program.places[it].block);
        if own == home {
            return [String::new(), "shared".into(), format!("[{array}+{offset}]")];
        }
        let map = format!("mov.u32 far, {array}; mapa.shared::cluster.u32 far, far, {home}; ");
        [map, "shared::cluster".into(), format!("[far+{offset}]")]
    }

    fn step(&self, at: usize, thread: usize) -> String {
        let Step { operation, semantics, .. } = self.program.steps[at];
        let how = qualifiers(semantics);
        let members = |phase| self.program.members(phase).map(|it| self.program.places[it]);
        match operation {
            Operation::Memory(access, word) => self.access(at, thread, access, word),
            Operation::Fence => format!("fence.{how};"),
            Operation::Arrive(phase) | Operation::Wait(phase) | Operation::Sync(phase) => {
                let arrives = operation == Operation::Arrive(phase);
                match phase.0 {
                    Barrier::Warp(_) => {
                        let mask: u32 = members(phase).map(|it| 1 << it.lane).sum();
                        format!("bar.warp.sync {mask:#x};")
                    }
                    Barrier::Named(name) => {
                        let warps = members(phase).fold(0u32, |set, it| set | 1 << it.warp);
                        let verb = if arrives { "arrive" } else { "sync" };
                        format!("barrier.{verb} {name}, {};", 32 * warps.count_ones())
                    }
                    Barrier::Memory { index, home } => {
                        let [map, space, address] = self.shared(thread, home, "bars", 8 * index);
                        match arrives {
                            true => format!("{map}mbarrier.arrive.{how}.{space}.b64 _, {address};"),
                            false => format!(
                                "AGAIN{at}: mbarrier.try_wait.parity.{how}.{space}.b64 p, {address}, {}; @!p bra AGAIN{at};",
                                phase.1 % 2
                            ),
                        }
                    }
                    Barrier::Cluster(_) if !arrives => "barrier.cluster.wait;".into(),
                    Barrier::Cluster(_) if semantics.releases() => "barrier.cluster.arrive;".into(),
                    Barrier::Cluster(_) => "barrier.cluster.arrive.relaxed;".into(),
                }
            }
        }
    }

    fn access(&self, at: usize, thread: usize, access: Access, word: Word) -> String {
        let [map, space, address] = match word {
            Word::Global(index) => {
                [String::new(), "global".into(), format!("[words+{}]", 4 * index)]
            }
            Word::Shared { index, home } => self.shared(thread, home, "cells", 4 * index),
        };
        let how = format!("{}.{space}", qualifiers(self.program.steps[at].semantics));
        // A race on a value that goes nowhere is no error.
        let keep = format!("st.global.u32 [loaded+{}], v;", 4 * at);
        let until = |least, read: String| {
            format!("AGAIN{at}: {read} setp.lt.u32 p, v, {least}; @p bra AGAIN{at};")
        };
        let text = match access {
            Access::Load => format!("ld.{how}.u32 v, {address}; {keep}"),
            Access::Store(value) => format!("st.{how}.u32 {address}, {value};"),
            Access::Atom(value) => format!("atom.{how}.max.u32 v, {address}, {value}; {keep}"),
            Access::Red(value) => format!("red.{how}.max.u32 {address}, {value};"),
            Access::Poll(least) => until(least, format!("ld.{how}.u32 v, {address};")),
            Access::AtomicPoll(least) => {
                until(least, format!("atom.{how}.or.b32 v, {address}, 0;"))
            }
        };
        map + &text
    }
}

/// Sets `p`.
fn is_among(threads: &[usize]) -> String {
    let others = threads[1..].iter().map(|thread| format!(" or.pred p, p, is{thread};"));
    format!("mov.pred p, is{};{}", threads[0], String::from_iter(others))
}

/// Such as `acq_rel.gpu`, from `AcqRel(Gpu)`.
fn qualifiers(semantics: Semantics) -> String {
    let name = format!("{semantics:?}").replace("AcqRel", "acq_rel").to_lowercase();
    name.replace('(', ".").replace(')', "")
}
