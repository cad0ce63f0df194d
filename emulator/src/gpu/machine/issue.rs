//! A warp as it issues an instruction: who it is, which lanes take part, and their registers.

use tilesim_isa::SiteId;
use tilesim_isa::gpu::Reg;

use super::{Access, Flow, Lanes, Registers, Route, Threads, Wait, WriteMask, illegal, members};
use crate::Fault;

pub struct Issue<'r> {
    pub registers: &'r mut Registers,
    /// The rank of the warp's block in the cluster.
    pub block: usize,
    pub block_id: [u32; 3],
    /// The warp's number in its block.
    pub index: usize,
    /// The warp's number in its cluster.
    pub actor: u32,
    /// The lanes that have not exited.
    pub live: u32,
    /// Those that wait at another instruction, which synchronises with this one.
    pub partners: u32,
    /// The lanes that execute the instruction.
    pub mask: WriteMask,
    pub pc: usize,
    pub site: SiteId,
}

impl Issue<'_> {
    /// The lanes that execute the instruction.
    pub fn lanes(&self) -> impl Iterator<Item = usize> + use<> {
        members(self.mask.lanes)
    }

    pub fn first_lane(&self) -> usize {
        self.mask.lanes.trailing_zeros() as usize
    }

    pub fn access(&self, route: Route) -> Access {
        Access { actor: self.actor, threads: Threads::Warp, route, atomic: false, site: self.site }
    }

    /// For an instruction that `lanes` must execute together: how it ends while some are missing.
    pub fn await_lanes(&self, lanes: u32) -> Option<Flow> {
        let missing = lanes & self.live & !(self.mask.lanes | self.partners);
        (missing != 0).then_some(Flow::Blocked(Wait::Lanes(missing)))
    }

    pub fn word(&self, reg: Reg, lane: usize) -> u32 {
        self.registers.words(reg)[lane]
    }

    /// The lanes that execute the instruction with the same value of `reg` as `lane`.
    pub fn alike(&self, reg: Reg, lane: usize) -> u32 {
        if self.registers.is_uniform(reg) {
            return self.mask.lanes;
        }
        let is_alike =
            |&other: &usize| self.registers.get(reg, other) == self.registers.get(reg, lane);
        self.lanes().filter(is_alike).fold(0, |lanes, other| lanes | 1 << other)
    }

    /// An operand that must be the same in all the lanes.
    pub fn agreed(&self, reg: Reg, what: &str) -> Result<u64, Fault> {
        let value = self.registers.get(reg, self.first_lane());
        if self.registers.is_uniform(reg)
            || self.lanes().all(|lane| self.registers.get(reg, lane) == value)
        {
            return Ok(value);
        }
        Err(illegal(format!("{what} must be the same in every lane of the warp, but it differs")))
    }

    /// An exchange is how a kernel makes a value uniform, so it pays to look.
    #[inline(always)]
    pub fn set_result(&mut self, dst: Reg, words: Lanes) {
        self.registers.set_words(dst, self.mask, &words);
        self.registers.notice_uniform(dst);
    }
}
