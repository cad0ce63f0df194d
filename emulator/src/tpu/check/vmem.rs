//! Holds a kernel's buffers to its `vmem_limit_bytes`.

use tilesim_isa::SiteId;
use tilesim_isa::target::Tpu;
use tilesim_isa::tpu::{Buffer, Parameter, Program, Space, vmem};

use super::Checker;
use crate::tpu::view::View;
use crate::{Fault, Kind};

pub(super) struct Budget {
    pub used: u64,
    limit: u64,
    capacity: u64,
}

impl Budget {
    pub fn new(program: &Program, chip: &Tpu) -> Budget {
        let limit = program.vmem_limit_bytes.unwrap_or(chip.default_vmem_limit_bytes);
        let used = parameters(program).fold(0, |sum: u64, (_, bytes)| sum.saturating_add(bytes));
        Budget { used, limit: limit.min(chip.vmem_bytes), capacity: chip.vmem_bytes }
    }

    fn exceeded(&self, buffer: &str) -> Fault {
        let Budget { used, limit, capacity } = *self;
        let message = format!("the kernel needs {used} bytes of VMEM, but its limit is {limit}");
        let help = match used <= capacity {
            true => format!(
                "use smaller blocks, or pass `pltpu.CompilerParams(vmem_limit_bytes={used})` or more"
            ),
            false => format!("use smaller blocks or less scratch: a core has {capacity} bytes"),
        };
        Fault::new(Kind::ResourceLimit, message).in_buffer(buffer, None).with_help(help)
    }
}

/// The parameters in VMEM, each with the bytes of all its buffers.
fn parameters(program: &Program) -> impl Iterator<Item = (&Buffer, u64)> {
    let sizes = program.parameters.iter().filter_map(|parameter| match parameter {
        Parameter::Block { window, .. } => {
            let (block, buffers) = (&window.block, 1 + u64::from(window.double_buffered));
            let sizes = block.shape.iter().copied();
            Some((
                block,
                vmem::window_bytes(&window.array_shape, sizes, block.element_bits, buffers),
            ))
        }
        Parameter::Scratch(buffer) => Some((buffer, scratch_bytes(buffer))),
        Parameter::Scalars { .. } | Parameter::Semaphores { .. } | Parameter::Whole { .. } => None,
    });
    sizes.filter(|(buffer, _)| buffer.space == Space::Vmem)
}

fn scratch_bytes(buffer: &Buffer) -> u64 {
    match buffer.space {
        Space::Vmem => vmem::scratch_bytes(&buffer.shape, buffer.element_bits),
        _ => 0,
    }
}

impl Checker<'_> {
    pub(super) fn check_parameters_fit(&mut self) {
        let largest = parameters(self.program).max_by_key(|&(_, bytes)| bytes);
        let Some((largest, _)) = largest.filter(|_| self.vmem.used > self.vmem.limit) else {
            return;
        };
        let note = |fault: Fault, (buffer, bytes): (&Buffer, u64)| {
            fault.with_note(format!("`{}` takes {bytes} bytes", buffer.name))
        };
        let fault = parameters(self.program)
            .fold(self.vmem.exceeded(&largest.name), note)
            .with_note("sizes include tile padding, and both buffers of a window that has two");
        self.error(fault, self.launch(self.program.call_site), None);
    }

    /// Counts a buffer that a scope has just allocated.
    pub fn enter_scope(&mut self, site: SiteId, view: &View, buffer: &Buffer) {
        let (before, bytes) = (self.vmem.used, scratch_bytes(buffer));
        self.vmem.used = before.saturating_add(bytes);
        self.records[view.allocation.0].scoped_vmem_bytes = self.vmem.used - before;
        if before <= self.vmem.limit && self.vmem.used > self.vmem.limit {
            let note = format!("this buffer takes {bytes} bytes, with {before} already in use");
            let fault = self.vmem.exceeded(&buffer.name).with_note(note);
            self.error(fault, self.party(self.now(site), "allocates"), None);
        }
    }
}
