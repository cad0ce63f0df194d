//! Stops a part of a grid as soon as it could tell that other parts run beside it.

use std::sync::atomic::{AtomicBool, Ordering};

use rustc_hash::FxHashMap;
use tilesim_isa::tpu::{Operand, Parameter, Program};

use crate::Stop;
use crate::check::{Budget, Ranges};
use crate::tpu::events::{Event, Observer, Safepoint};
use crate::tpu::memory::{AllocationId, Memory, View, for_each_run};

/// The output blocks that some part has entered. Outputs are the first allocations.
pub(in crate::tpu) struct Claims(Vec<Blocks>);

struct Blocks {
    /// How many there are along each axis.
    counts: Vec<u64>,
    is_claimed: Vec<AtomicBool>,
}

impl Claims {
    /// `None` if an output has no window.
    pub fn new(program: &Program, outputs: usize) -> Option<Claims> {
        let blocks = |output| {
            let window = program.parameters.iter().find_map(|parameter| match parameter {
                Parameter::Block { operand, window, .. } if *operand == Operand::Output(output) => {
                    Some(window)
                }
                _ => None,
            })?;
            let axes = window.array_shape.iter().zip(&window.block.shape);
            let counts: Vec<u64> = axes.map(|(all, &size)| all.div_ceil(size.max(1))).collect();
            let is_claimed = (0..counts.iter().product()).map(|_: u64| false.into()).collect();
            Some(Blocks { counts, is_claimed })
        };
        (0..outputs).map(blocks).collect::<Option<_>>().map(Claims)
    }

    pub fn are_complete(&self) -> bool {
        self.0.iter().flat_map(|blocks| &blocks.is_claimed).all(|it| it.load(Ordering::Relaxed))
    }

    /// Returns whether this is the block's first claim. `index` is within the array.
    fn claim(&self, array: AllocationId, index: &[i64]) -> bool {
        let Blocks { counts, is_claimed } = &self.0[array.0];
        let flat = index.iter().zip(counts).fold(0, |flat, (&at, count)| flat * count + at as u64);
        is_claimed.get(flat as usize).is_some_and(|flag| !flag.swap(true, Ordering::Relaxed))
    }
}

/// A buffer that lasts from step to step.
enum Lasting {
    /// With the bits that this part has written.
    Scratch(Ranges<bool>),
    /// The body must leave it as it is.
    Input,
}

pub(super) struct Isolation<'a> {
    claims: &'a Claims,
    lasting: FxHashMap<AllocationId, Lasting>,
    budget: Budget,
    is_alone: bool,
}

impl<'a> Isolation<'a> {
    pub fn new(claims: &'a Claims, budget: Budget) -> Self {
        Isolation { claims, lasting: FxHashMap::default(), budget, is_alone: true }
    }

    fn load(&mut self, view: &View) {
        if let Some(Lasting::Scratch(written)) = self.lasting.get(&view.allocation) {
            for_each_run(view, None, |run| {
                written.for_each(&run.bits, |_, is| self.is_alone &= is)
            });
        }
    }

    fn store(&mut self, view: &View, mask: Option<&[u32]>) {
        match self.lasting.get_mut(&view.allocation) {
            Some(Lasting::Scratch(written)) => {
                for_each_run(view, mask, |run| {
                    written.set(run.bits.clone(), true, &mut self.budget)
                });
            }
            Some(Lasting::Input) => self.is_alone = false,
            None => {}
        }
    }
}

impl Observer for Isolation<'_> {
    #[inline(always)]
    fn observe(&mut self, event: Event, _: &Memory) {
        match event {
            Event::Bound { parameter, view } => {
                let lasting = match parameter {
                    Parameter::Scratch(_) => Lasting::Scratch(Ranges::default()),
                    Parameter::Block { window, .. } if !window.fetches => return,
                    _ => Lasting::Input,
                };
                self.lasting.insert(view.allocation, lasting);
            }
            Event::Loaded { view, .. } => self.load(view),
            // Its warning depends on what the whole grid does with the value.
            Event::Overread { is_padding: false, .. } => self.is_alone = false,
            Event::Stored { view, mask, .. } => self.store(view, mask.map(|mask| mask.1)),
            Event::OutputBlockEntered { array, index, .. } => {
                self.is_alone &= self.claims.claim(array.allocation, index);
            }
            _ => {}
        }
    }

    #[inline(always)]
    fn safepoint(&mut self, point: Safepoint, _: &Memory) -> Result<(), Stop> {
        let goes_on = matches!(point, Safepoint::Before(_)) || self.is_alone;
        if goes_on { Ok(()) } else { Err(Stop::Interrupted) }
    }
}
