//! A block's allocations of tensor memory may not grow (9.7.16.7.1).

use tilesim_isa::gpu::Program;

use crate::check::{Waiver, Waivers};
use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Access, Warp};
use crate::{Finding, Kind, Party, Severity};

#[derive(Clone, Copy)]
struct Allocation {
    by: Access,
    columns: usize,
}

pub struct Allocations<'a> {
    program: &'a Program,
    waivers: &'a Waivers,
    /// By the block's rank.
    latest: Vec<Option<Allocation>>,
    /// Each with the smaller one before it.
    grown: Vec<[Allocation; 2]>,
}

impl<'a> Allocations<'a> {
    pub fn new(program: &'a Program, waivers: &'a Waivers) -> Self {
        Allocations { program, waivers, latest: Vec::new(), grown: Vec::new() }
    }

    fn allocated(&mut self, block: usize, own: Allocation) {
        self.latest.resize(self.latest.len().max(block + 1), None);
        if let Some(earlier) = self.latest[block].replace(own)
            && earlier.columns < own.columns
            && !self.waivers.excuse(Waiver::GrowingTmemAllocation)
        {
            self.grown.push([own, earlier]);
        }
    }
}

impl Observer for Allocations<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        if let Event::TmemAllocated { by, block, ref columns, .. } = *event {
            self.allocated(block, Allocation { by, columns: columns.len() });
        }
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        let party = |Allocation { by, columns }| Party {
            site: self.program.sites[by.site].clone(),
            actor: warps[by.actor as usize].actor(),
            action: format!("allocates {columns} columns"),
        };
        findings.extend(self.grown.drain(..).map(|[own, earlier]| Finding {
            kind: Kind::IllegalInstruction,
            severity: Severity::Error,
            message: format!(
                "a block's allocations of tensor memory may not grow, but one of {} columns follows one of {}",
                own.columns, earlier.columns
            ),
            at: party(own),
            other: Some(party(earlier)),
            buffer: Some("tensor memory".to_owned()),
            index: None,
            notes: Vec::new(),
            seed: None,
            address: None,
            help: Some("allocate the largest first, or allocate once and divide the columns between the buffers".to_owned()),
        }));
    }
}
