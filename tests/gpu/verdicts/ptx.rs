//! Writes a program as a PTX module, with the launch that puts its threads in their places.

use tilesim::{Launch, Param, PtxCall};

use super::program::*;

/// Of each of the two buffers.
pub const BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// The threads of a step share its instructions.
    InOrder,
    /// A branch for each thread.
    Branches,
}

pub struct Module<'a> {
    pub program: &'a Program,
    pub layout: Layout,
}

/// What must come before an instruction, its state space and its address.
type Operand = (String, &'static str, String);

impl Module<'_> {
    pub fn launch(&self) -> Launch {
        let buffer = |name| Param::buffer(name, "uint8".parse().unwrap(), &[BYTES as _]);
        let extent = |part| self.program.extent(part);
        let (blocks, threads) = (extent(|it| it.block), 32 * extent(|it| it.warp));
        let (grid, params) =
            (blocks * extent(|it| it.cluster), vec![buffer("words"), buffer("kept")]);
        let mut call = PtxCall::new("drawn", &[grid], &[threads], params);
        call.cluster = Some(vec![blocks]);
        Launch::of_ptx("h100".parse().unwrap(), self.text(), call)
    }

    pub fn text(&self) -> String {
        let Program { places, steps, .. } = self.program;
        let mut lines = self.prologue();
        for (thread, place) in places.iter().enumerate() {
            let block = place.cluster * self.program.extent(|it| it.block) + place.block;
            let (number, float) =
                (1000 * block + 32 * place.warp + place.lane, FLOATS[thread].to_bits());
            lines.push(format!(
                "setp.eq.u32 is{thread}, me, {number}; selp.b32 own, {}, own, is{thread}; selp.b32 real, {float}, real, is{thread};",
                thread + 1
            ));
        }
        lines.push(format!("{} @!p ret;", is_among(self.program.everyone())));
        lines.push("sub.u32 x, own, 1; mad.wide.u32 kept, x, 4, kept;".into());
        if self.layout == Layout::InOrder {
            for (at, step) in steps.iter().enumerate() {
                let (test, text) = (is_among(step.threads), self.step(at, step.threads));
                lines.push(format!("{test} @!p bra OTHERS{at}; {text} OTHERS{at}:"));
            }
        } else {
            for thread in 0..places.len() {
                lines.push(format!("@!is{thread} bra OTHERS{thread};"));
                let own = (0..steps.len()).filter(|&at| steps[at].threads >> thread & 1 == 1);
                lines.extend(own.map(|at| self.step(at, 1 << thread)));
                lines.push(format!("ret; OTHERS{thread}:"));
            }
        }
        lines.push("ret;\n}\n".into());
        lines.join("\n")
    }

    /// Every block prepares every shared word and mbarrier.
    fn prologue(&self) -> Vec<String> {
        let mut lines = vec![
            ".version 8.7\n.target sm_90a\n.address_size 64".to_owned(),
            ".visible .entry drawn(.param .u64 p_words, .param .u64 p_kept) {".into(),
            format!(".shared .align 16 .b8 cells[{}]; .shared .align 8 .b64 bars[{MBARRIERS}];", WORDS as u32 * STRIDE),
            ".reg .pred p, is<4>; .reg .b32 me, own, real, v, x, tries, near; .reg .b64 words, kept, far, state;".into(),
            "ld.param.u64 words, [p_words]; ld.param.u64 kept, [p_kept];".into(),
            "mov.u32 v, 0; mov.u32 own, 0; mov.u32 real, 0; mov.u64 state, 0;".into(),
            "mov.u32 me, %tid.x; setp.eq.u32 p, me, 0;".into(),
        ];
        for word in (0..WORDS).filter(|word| self.program.homes[word / 2].is_some()) {
            lines.push(format!("@p st.shared.v4.u32 [cells+{}], {{v, v, v, v}};", offset(word)));
        }
        for (at, Mbarrier { count, .. }) in self.program.mbarriers.iter().enumerate() {
            lines.push(format!("@p mbarrier.init.shared.b64 [bars+{}], {count};", 8 * at));
        }
        lines.push(format!("{} barrier.cluster.arrive; barrier.cluster.wait;", self.proxy_fence()));
        lines.push("mov.u32 x, %ctaid.x; mad.lo.u32 me, x, 1000, me;".into());
        lines
    }

    /// It follows every step, since the search knows of no proxies.
    fn proxy_fence(&self) -> &'static str {
        let is_bulk =
            |it: &Step| matches!(it.operation, Operation::Fetch { .. } | Operation::Export { .. });
        if self.program.steps.iter().any(is_bulk) { "fence.proxy.async;" } else { "" }
    }

    fn step(&self, at: usize, threads: Threads) -> String {
        let Step { guard, operation, .. } = self.program.steps[at];
        let label = format!("{at}_{threads}");
        let (text, fence) = (self.operation(operation, at, threads, &label), self.proxy_fence());
        match guard.map(compare) {
            None => format!("{text} {fence}"),
            Some(test) if text.matches(';').count() == 1 && !operation.takes_whole_warp() => {
                format!("{test} @p {text} {fence}")
            }
            Some(test) => format!("{test} @!p bra SKIP{label}; {text} SKIP{label}: {fence}"),
        }
    }

    fn operation(&self, operation: Operation, at: usize, threads: Threads, label: &str) -> String {
        let bar = |mbarrier: usize| format!("[bars+{}]", 8 * mbarrier);
        let wait = |verb, mbarrier, phase| {
            let (form, phase) = match phase {
                Phase::Parity(parity) => (".parity", parity.to_string()),
                Phase::OfArrival => ("", "state".into()),
            };
            format!(
                "mbarrier.{verb}{form}.acquire.cluster.shared.b64 p, {}, {phase};",
                bar(mbarrier)
            )
        };
        match operation {
            Operation::Memory(access) => self.access(access, at, threads),
            Operation::Poll(access, test, retry) => {
                let attempt =
                    format!("AGAIN{label}: {} {}", self.access(access, at, threads), compare(test));
                let looped = |body: &str| {
                    format!("{attempt} @p bra DONE{label}; {body} bra AGAIN{label}; DONE{label}:")
                };
                match retry {
                    Retry::Nothing => format!("{attempt} @!p bra AGAIN{label};"),
                    Retry::Count => {
                        let count =
                            format!("add.u32 tries, tries, 1; min.u32 tries, tries, {MOST_TRIES};");
                        format!("mov.u32 tries, 0; {} mov.u32 v, tries;", looped(&count))
                    }
                    Retry::Store(word) => {
                        let (before, space, address) = self.word(word, false, threads);
                        looped(&format!("{before}st.release.gpu.{space}.u32 {address}, 1;"))
                    }
                }
            }

            Operation::Keep => format!("st.global.u32 [kept+{}], v;", 4 * THREADS * at),
            Operation::Exit => "ret;".into(),
            Operation::WarpSync => {
                let lanes =
                    members(self.program.around(members(threads).next().unwrap(), Level::Warp));
                format!(
                    "bar.warp.sync {};",
                    lanes.map(|it| 1 << self.program.places[it].lane).sum::<u32>()
                )
            }
            Operation::Named { id, warps, waits } => {
                let count =
                    warps.map_or(String::new(), |warps| format!(", {}", 32 * u32::from(warps)));
                format!("barrier.{} {id}{count};", if waits { "sync" } else { "arrive" })
            }
            Operation::ClusterArrive => "barrier.cluster.arrive;".into(),
            Operation::ClusterWait => "barrier.cluster.wait;".into(),
            Operation::Arrive { mbarrier, count, bytes } => {
                let home = self.program.mbarriers[mbarrier].home;
                let (before, space, address) =
                    self.shared(home, "bars", 8 * mbarrier as u32, threads);
                let state = if before.is_empty() { "state" } else { "_" };
                before
                    + &match (count, bytes) {
                        (0, _) => format!(
                            "mbarrier.expect_tx.relaxed.cluster.{space}.b64 {address}, {bytes};"
                        ),
                        (_, 0) => format!(
                            "mbarrier.arrive.release.cluster.{space}.b64 {state}, {address}, {count};"
                        ),
                        _ => format!(
                            "mbarrier.arrive.expect_tx.release.cluster.{space}.b64 {state}, {address}, {bytes};"
                        ),
                    }
            }
            Operation::Wait(mbarrier, phase) => {
                let verb = if at.is_multiple_of(2) { "try_wait" } else { "test_wait" };
                format!("AGAIN{label}: {} @!p bra AGAIN{label};", wait(verb, mbarrier, phase))
            }
            Operation::TestWait(mbarrier, phase) => {
                wait("test_wait", mbarrier, phase) + " selp.u32 v, 1, 0, p;"
            }
            Operation::Fetch { from, to, mbarrier } => format!(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [cells+{}], [words+{}], {STRIDE}, {};",
                offset(to),
                offset(from),
                bar(mbarrier)
            ),
            Operation::Export { from, to } => format!(
                "cp.async.bulk.global.shared::cta.bulk_group [words+{}], [cells+{}], {STRIDE}; cp.async.bulk.commit_group;",
                offset(to),
                offset(from)
            ),
            Operation::AwaitExports => "cp.async.bulk.wait_group 0;".into(),
            Operation::AsyncCopy { from, to } => {
                format!(
                    "cp.async.ca.shared.global [cells+{}], [words+{}], 4;",
                    offset(to),
                    offset(from)
                )
            }
            Operation::AwaitCopies => "cp.async.wait_all;".into(),
            Operation::ArriveAfterCopies(mbarrier) => {
                format!("cp.async.mbarrier.arrive.noinc.shared.b64 {};", bar(mbarrier))
            }
        }
    }

    fn access(&self, access: Access, at: usize, threads: Threads) -> String {
        let (before, space, address) = self.word(access.word, access.is_indexed, threads);
        let how = |ordered| match access.strength {
            Strength::Weak => format!("weak.{space}"),
            Strength::Relaxed => format!("relaxed.gpu.{space}"),
            Strength::Ordered => format!("{ordered}.gpu.{space}"),
        };
        let atomic = |update, value| match update {
            Update::Add => ("add.u32", operand(value)),
            Update::AddFloat => (
                "add.f32",
                match value {
                    Value::Constant(bits) => format!("0f{bits:08x}"),
                    value => operand(value),
                },
            ),
            Update::Max => ("max.u32", operand(value)),
            Update::Or => ("or.b32", operand(value)),
            Update::Exchange => ("exch.b32", operand(value)),
            Update::Swap(expected) => ("cas.b32", format!("{expected}, {}", operand(value))),
        };
        before
            + &match access.action {
                Action::Load => format!("ld.{}.u32 v, {address};", how("acquire")),
                Action::Store(value) => {
                    format!("st.{}.u32 {address}, {};", how("release"), operand(value))
                }
                Action::Reduce(update, value)
                    if at.is_multiple_of(2)
                        && !matches!(update, Update::Exchange | Update::Swap(_)) =>
                {
                    let (name, operands) = atomic(update, value);
                    format!("red.{}.{name} {address}, {operands};", how("release"))
                }
                Action::Atom(update, value) | Action::Reduce(update, value) => {
                    let result = if matches!(access.action, Action::Atom(..)) { "v" } else { "x" };
                    let (name, operands) = atomic(update, value);
                    format!("atom.{}.{name} {result}, {address}, {operands};", how("acq_rel"))
                }
            }
    }

    fn word(&self, word: usize, is_indexed: bool, threads: Threads) -> Operand {
        let (at, bit) = (offset(word), "and.b32 x, v, 1;");
        match (self.program.homes[word / 2], is_indexed) {
            (None, false) => (String::new(), "global", format!("[words+{at}]")),
            (None, true) => (
                format!("{bit} mad.wide.u32 far, x, {STRIDE}, words; "),
                "global",
                format!("[far+{at}]"),
            ),
            (Some(home), false) => self.shared(home, "cells", at, threads),
            (Some(home), true) => {
                let before = format!(
                    "{} {bit} mad.lo.u32 near, x, {STRIDE}, near; ",
                    self.map(home, "cells")
                );
                (before, "shared::cluster", format!("[near+{at}]"))
            }
        }
    }

    fn shared(&self, home: usize, array: &str, offset: u32, threads: Threads) -> Operand {
        match threads & !self.program.around(home, Level::Block) {
            0 => (String::new(), "shared", format!("[{array}+{offset}]")),
            _ => (self.map(home, array), "shared::cluster", format!("[near+{offset}]")),
        }
    }

    fn map(&self, home: usize, array: &str) -> String {
        let block = self.program.places[home].block;
        format!("mov.u32 near, {array}; mapa.shared::cluster.u32 near, near, {block}; ")
    }
}

fn offset(word: usize) -> u32 {
    word as u32 * STRIDE
}

fn operand(value: Value) -> String {
    match value {
        Value::Constant(it) => it.to_string(),
        Value::Register => "v".into(),
        Value::Own => "own".into(),
        Value::OwnFloat => "real".into(),
    }
}

/// Sets `p`.
fn compare(test: Test) -> String {
    match test {
        Test::Is(it) => format!("setp.eq.u32 p, v, {it};"),
        Test::IsNot(it) => format!("setp.ne.u32 p, v, {it};"),
        Test::AtLeast(it) => format!("setp.ge.u32 p, v, {it};"),
    }
}

/// Sets `p`.
fn is_among(threads: Threads) -> String {
    let mut threads = members(threads);
    let first = threads.next().unwrap();
    format!(
        "mov.pred p, is{first};{}",
        String::from_iter(threads.map(|it| format!(" or.pred p, p, is{it};")))
    )
}
