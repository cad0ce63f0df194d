//! The tensor core may take an operand from a collector buffer or read it again (9.7.16.10). So an
//! MMA that allows that needs a buffer that is still filled, and with the operand that it names.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::Program;
use tilesim_isa::gpu::tcgen05::{Collector, Usage};

use crate::gpu::events::{Event, Observer};
use crate::gpu::machine::{Access, TensorMma, Warp};
use crate::verdict::Evidence;
use crate::{Finding, Kind, Party, Severity};

/// A's buffer, and then the four of B.
const NAMES: [&str; 5] = ["a", "b0", "b1", "b2", "b3"];

#[derive(Clone, Default)]
enum Buffer {
    #[default]
    Unused,
    Discarded(Access),
    /// With a hash of each line from number `first` on.
    Filled {
        by: Access,
        lines: Vec<u64>,
        first: u32,
        max_shift: u32,
    },
}

/// That of a block, or of a pair.
#[derive(Clone, Default)]
struct TensorCore {
    buffers: [Buffer; NAMES.len()],
    issuer: Option<Access>,
    /// If so, the order of their MMAs decides what the buffers hold, and nothing is reported.
    has_several_issuers: bool,
    reuse: Option<SiteId>,
}

struct Misuse {
    by: Access,
    buffer: usize,
    cause: &'static str,
    other: Option<(Access, &'static str)>,
}

pub struct Collectors<'a> {
    program: &'a Program,
    /// By the block's rank.
    cores: Vec<TensorCore>,
    /// One for each line.
    misuses: Vec<Misuse>,
    reported: usize,
}

impl<'a> Collectors<'a> {
    pub fn new(program: &'a Program) -> Self {
        Collectors { program, cores: Vec::new(), misuses: Vec::new(), reported: 0 }
    }

    fn collect(
        &mut self,
        mma: &TensorMma,
        block: usize,
        buffer: usize,
        usage: Usage,
        lines: &[u64],
    ) {
        self.cores.resize_with(self.cores.len().max(block + 1), TensorCore::default);
        let (core, by) = (&mut self.cores[block], mma.access);
        let issuer = core.issuer.get_or_insert(by);
        core.has_several_issuers |= (issuer.actor, issuer.route) != (by.actor, by.route);
        if matches!(usage, Usage::Use | Usage::LastUse) {
            core.reuse.get_or_insert(by.site);
            if let Some((cause, other)) = core.buffers[buffer].flaw(mma, lines)
                && !core.has_several_issuers
                && self.misuses.iter().all(|known| known.by.site != by.site)
            {
                self.misuses.push(Misuse { by, buffer, cause, other });
            }
        }
        match (usage, &mut core.buffers[buffer]) {
            (Usage::Fill, buffer) => {
                let (first, max_shift) = (mma.column_mask.shift(), mma.shape.max_shift);
                *buffer = Buffer::Filled { by, lines: lines.to_vec(), first, max_shift };
            }
            (Usage::LastUse | Usage::Discard, buffer @ Buffer::Filled { .. }) => {
                *buffer = Buffer::Discarded(by)
            }
            _ => {}
        }
    }
}

impl Buffer {
    /// Why `mma` cannot take its operand, of these lines, from here.
    fn flaw(
        &self,
        mma: &TensorMma,
        own: &[u64],
    ) -> Option<(&'static str, Option<(Access, &'static str)>)> {
        match *self {
            Buffer::Unused => Some(("which nothing has filled", None)),
            Buffer::Discarded(by) => Some(("which has been discarded", Some((by, "discards it")))),
            Buffer::Filled { by, ref lines, first, max_shift } => {
                let shift = mma.column_mask.shift();
                let filled = lines.iter().skip(shift.saturating_sub(first) as usize);
                let wanted = own.iter().skip(first.saturating_sub(shift) as usize);
                let cause = if shift != first && shift > max_shift {
                    "whose fill has a maximum shift below this one's"
                } else if lines.len() != own.len() || filled.zip(wanted).any(|(a, b)| a != b) {
                    "which holds other values than the operand that it names"
                } else {
                    return None;
                };
                Some((cause, Some((by, "fills it"))))
            }
        }
    }
}

impl Observer for Collectors<'_> {
    #[inline(always)]
    fn observe(&mut self, event: &Event) {
        if let Event::Collected { mma, block, of_b, collector, lines } = *event {
            let Collector { buffer, usage } = collector;
            self.collect(mma, block, usize::from(of_b) + usize::from(buffer), usage, lines);
        }
    }

    fn report(&mut self, warps: &[Warp], findings: &mut Vec<Finding>) {
        let party = |(by, action): (Access, &str)| Party {
            site: self.program.sites[by.site].clone(),
            actor: warps[by.actor as usize].actor(),
            action: action.to_owned(),
        };
        let first = std::mem::replace(&mut self.reported, self.misuses.len());
        findings.extend(self.misuses[first..].iter().map(|&Misuse { by, buffer, cause, other }| Finding {
            kind: Kind::IllegalInstruction,
            severity: Severity::Error,
            message: format!("an MMA reuses the collector buffer `{}`, {cause}", NAMES[buffer]),
            at: party((by, "reuses it")),
            other: other.map(party),
            buffer: None,
            index: None,
            notes: Vec::new(),
            seed: None,
            address: None,
            help: Some("use `::fill` for each new operand; an MMA without `.collector` discards `a`, or `b0` if it is `.ws`".to_owned()),
        }));
    }

    fn doubt(&mut self, evidence: &mut Evidence) {
        let shared = self.cores.iter_mut().filter(|core| core.has_several_issuers);
        for site in shared.filter_map(|core| core.reuse.take()) {
            evidence.doubt(&self.program.sites[site], |at| {
                format!(
                    "the MMA at {at} reuses a collector buffer, and other threads issue MMAs too"
                )
            });
        }
    }
}
