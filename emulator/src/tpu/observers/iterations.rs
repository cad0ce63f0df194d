//! Checks that no iteration of a `parallel_loop` depends on another through memory.

use std::cell::LazyCell;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::tpu::{Binary, Iteration, Manner, Op};

use super::doubt::Doubt;
use super::reporter::{Reporter, element};
use crate::check::Ranges;
use crate::tpu::events::{Event, Safepoint};
use crate::tpu::memory::{AllocationId, Memory, View, for_each_run};
use crate::{AccessKind, Fault, Kind};

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    Add(Binary),
}

impl Use {
    fn action(self) -> &'static str {
        match self {
            Use::Read => "reads it",
            Use::Write => "writes it",
            Use::Add(_) => "adds to it",
        }
    }
}

/// The first read, write and sum. Each stands for the later ones, whose iterations come no earlier.
type Firsts = [Option<(u32, SiteId, Use)>; 3];

#[derive(Default)]
struct Loop {
    /// Counted from 1.
    iteration: u32,
    uses: FxHashMap<AllocationId, Ranges<Option<Firsts>>>,
}

pub(super) struct Iterations {
    /// By core, the loops that it is in.
    loops: Vec<Vec<Loop>>,
    /// What the running store has replaced.
    replaced: Vec<u32>,
}

impl Iterations {
    pub fn new(run: &Reporter) -> Option<Box<Self>> {
        let loops = (0..run.topology.cores()).map(|_| Vec::new()).collect();
        let has_any = run.program.body.code.iter().any(|it| matches!(it.op, Op::Parallel(_)));
        has_any.then(|| Iterations { loops, replaced: Vec::new() }.into())
    }

    pub fn safepoint(&mut self, point: Safepoint, memory: &Memory, run: &mut Reporter) {
        let (Safepoint::Before(frame), loops) = (point, &mut self.loops[run.core as usize]) else {
            return;
        };
        match &frame.instruction.op {
            Op::Parallel(Iteration::BeforeFirst) => loops.push(Loop::default()),
            Op::Parallel(Iteration::Next) => {
                loops.last_mut().into_iter().for_each(|it| it.iteration += 1)
            }
            Op::Parallel(Iteration::AfterLast) => {
                let uses = loops.pop().into_iter().flat_map(|it| it.uses.into_values());
                uses.for_each(|mut uses| uses.clear(&mut run.budget));
            }
            Op::Store { place, .. } if !loops.is_empty() => {
                self.replaced = memory.contents(&frame.locate(place))
            }
            _ => {}
        }
    }

    pub fn observe(&mut self, event: Event, memory: &Memory, run: &mut Reporter) {
        let loops = &mut self.loops[run.core as usize];
        match event {
            _ if loops.is_empty() => {}
            Event::Released { view, .. } => {
                let uses = loops.iter_mut().filter_map(|it| it.uses.remove(&view.allocation));
                uses.for_each(|mut uses| uses.clear(&mut run.budget));
            }
            Event::Loaded { manner: Manner::Atomic(..), .. } => {}
            Event::Loaded { site, view, .. } | Event::Indexed { site, list: view } => {
                touch(loops, (site, Use::Read), view, None, |_| false, run);
            }
            Event::Stored { site, view, mask, manner, .. } => {
                let how =
                    if let Manner::Atomic(op, _) = manner { Use::Add(op) } else { Use::Write };
                let stored = LazyCell::new(|| memory.contents(view));
                let is_kept = |part: Range<usize>| {
                    self.replaced.get(part.clone()).is_some_and(|old| stored.get(part) == Some(old))
                };
                touch(loops, (site, how), view, mask.map(|mask| mask.1), is_kept, run);
            }
            Event::DmaStarted(transfer) if transfer.amount != 0 => {
                let written = transfer.atomic().map_or(Use::Write, Use::Add);
                for (kind, how) in [(AccessKind::Read, Use::Read), (AccessKind::Write, written)] {
                    transfer.for_each_region(kind, |view, _| {
                        touch(loops, (transfer.site, how), view, None, |_| false, run)
                    });
                }
            }
            _ => {}
        }
    }
}

/// `is_kept` says whether a store has left some lanes as they were.
fn touch(
    loops: &mut [Loop],
    (site, how): (SiteId, Use),
    view: &View,
    mask: Option<&[u32]>,
    is_kept: impl Fn(Range<usize>) -> bool,
    run: &mut Reporter,
) {
    let place = match how {
        Use::Read => 0,
        Use::Write => 1,
        Use::Add(_) => 2,
    };
    let (mut conflict, mut doubt) = (None, None);
    for Loop { iteration, uses } in loops {
        let uses = uses.entry(view.allocation).or_default();
        for_each_run(view, mask, |span| {
            uses.for_each(&span.bits, |bits, firsts| {
                for &old in firsts.iter().flatten().flatten().filter(|it| it.0 != *iteration) {
                    match (old.2, how) {
                        (Use::Read, Use::Read) => {}
                        (Use::Add(_), Use::Add(op)) => {
                            doubt = doubt.or((op == Binary::Add).then_some(Doubt::OrderOfSums))
                        }
                        (Use::Write, Use::Write) if is_kept(span.lanes(&bits)) => {
                            doubt = Some(Doubt::EqualStores)
                        }
                        _ => _ = conflict.get_or_insert((bits.start, old, *iteration)),
                    }
                }
            });
            uses.update(&span.bits, &mut run.budget, |firsts| {
                let mut firsts = firsts.unwrap_or_default();
                firsts[place].get_or_insert((*iteration, site, how));
                Some(firsts)
            });
        });
    }
    doubt.into_iter().for_each(|doubt| run.doubt(site, doubt));
    let Some((bit, (earlier, other_site, other), iteration)) = conflict else { return };
    let array = &run.arrays[view.allocation];
    let index = array.index(bit);
    let message = format!(
        "two iterations of a `parallel_loop` use {}, and one of them writes it",
        element(&array.name, &index)
    );
    let fault = Fault::new(Kind::Race, message)
        .in_buffer(&array.name, Some(index))
        .with_note("the compiler may overlap the iterations, and reorder them")
        .with_help("pass the value on in `carry`, or use `pl.loop`");
    let party = |site, how: Use, number: u32| {
        run.here(site, &format!("{} in iteration {}", how.action(), number - 1))
    };
    run.error(fault, party(site, how, iteration), Some(party(other_site, other, earlier)));
}
