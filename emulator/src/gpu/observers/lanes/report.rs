//! Puts a hazard among lanes into words.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::Program;

use super::Touch;
use crate::finding::quoted;
use crate::gpu::machine::Pointer;
use crate::gpu::memory::{global_element, shared_element};
use crate::{Actor, Finding, Kind, Party, Severity};

pub(super) enum Hazard {
    /// The later touch comes first.
    Race { warp: u32, pointer: Pointer, touches: Box<[Touch; 2]> },
    /// The first warp is at the barrier, and threads of the second have stored after it.
    SkippedBarrier { warps: [u32; 2], sites: [SiteId; 2] },
}

impl Hazard {
    pub fn into_finding(self, program: &Program, actor: impl Fn(u32) -> Actor) -> Finding {
        let party = |warp, site, action: String| Party {
            site: program.sites[site].clone(),
            actor: actor(warp),
            action,
        };
        match self {
            Hazard::Race { warp, pointer, touches } => {
                let (buffer, index) = match pointer {
                    Pointer::Shared(at) => shared_element(program, at),
                    Pointer::Global { buffer, offset } => {
                        let buffer = &program.global_buffers[buffer];
                        (buffer.name.clone(), Some(global_element(buffer, offset)))
                    }
                    Pointer::Parameters { .. } | Pointer::Local { .. } => {
                        unreachable!("no two lanes share those")
                    }
                };
                let [this, that] = touches.map(|touch| if touch.writes { "write" } else { "read" });
                let [at, other] = touches.map(|touch| {
                    let verb = if touch.writes { "writes" } else { "reads" };
                    party(
                        warp,
                        touch.site,
                        format!("{verb} in lane {}", touch.lanes.trailing_zeros()),
                    )
                });
                let is_volatile = touches.iter().all(|touch| touch.is_volatile);
                let help =
                    if touches[0].site == touches[1].site && touches[1].writes && touches[0].writes
                    {
                        "give each thread a place of its own, or use an atomic"
                    } else {
                        "put `__syncwarp()` between the two"
                    };
                Finding {
                    kind: Kind::Race,
                    severity: if is_volatile { Severity::Warning } else { Severity::Error },
                    message: format!("a {this} of {} races with a {that} by another lane of the same warp", quoted(&buffer)),
                    at,
                    other: Some(other),
                    buffer: Some(buffer),
                    index,
                    notes: vec!["the lanes of a warp may run at their own pace, and nothing synchronises these".into()],
                    help: Some(help.into()),
                }
            }
            Hazard::SkippedBarrier { warps: [own, other], sites: [barrier, store] } => Finding {
                kind: Kind::IllegalInstruction,
                severity: if own == other { Severity::Error } else { Severity::Warning },
                message: format!(
                    "a barrier is under divergence: some {} go round it",
                    if own == other { "lanes of the warp" } else { "warps of the block" }
                ),
                at: party(own, barrier, "waits here".into()),
                other: Some(party(
                    other,
                    store,
                    "has threads that come here without having waited".into(),
                )),
                buffer: None,
                index: None,
                notes: vec![
                    "it ends only because those threads exit, and orders nothing that they do"
                        .into(),
                ],
                help: Some(
                    "move the barrier out of the condition, so that all threads reach it".into(),
                ),
            },
        }
    }
}
