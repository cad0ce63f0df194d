//! Holds an address to the state space of its instruction.

use tilesim_isa::gpu::address::Region;
use tilesim_isa::gpu::{Address, Space, Window};

use super::Memory;
use crate::Fault;
use crate::gpu::machine::{Issue, Pointer, illegal};

impl Memory<'_> {
    /// As [`Memory::resolve`], for a `value` that must lie in the window of `address`.
    #[inline]
    pub fn confined(
        &self,
        warp: &Issue,
        address: &Address,
        value: u64,
        lane: usize,
    ) -> Result<Pointer, Fault> {
        if address.space != Space::Generic && value >> 32 != 0 {
            self.check_truncation(warp, address, value)?;
        }
        let pointer = self.resolve(address, value, lane)?;
        match self.memory_of(warp, pointer, value) {
            memory if address.window.contains(memory) => Ok(pointer),
            memory => Err(outside(address.window, memory)),
        }
    }

    #[inline]
    fn memory_of(&self, warp: &Issue, pointer: Pointer, value: u64) -> Window {
        match pointer {
            // The buffer's start decides, so that a stray index is out of bounds and no more.
            Pointer::Global { offset, .. }
                if self.program.constant_window.contains(&value.wrapping_sub(offset as u64)) =>
            {
                Window::CONSTANT
            }
            Pointer::Global { .. } => Window::GLOBAL,
            Pointer::Parameters { .. } => Window::PARAMETERS,
            Pointer::Shared(at) if at.block == warp.block => Window::OWN_SHARED,
            Pointer::Shared(_) => Window::PEER_SHARED,
            Pointer::Local { .. } => Window::LOCAL,
        }
    }

    /// A shared or local address is cut to 32 bits, which is right only for a generic one of that memory.
    fn check_truncation(&self, warp: &Issue, address: &Address, value: u64) -> Result<(), Fault> {
        if Region::of(Space::Generic, value) == Region::of(address.space, value) {
            return Ok(());
        }
        let own = if address.space == Space::Local { Window::LOCAL } else { Window::CLUSTER };
        match self.resolve(&Address { space: Space::Generic, ..*address }, value, 0) {
            Ok(pointer) => Err(outside(own, self.memory_of(warp, pointer, value))),
            Err(_) => Ok(()),
        }
    }
}

#[cold]
fn outside(window: Window, memory: Window) -> Fault {
    if window == Window::TENSOR_MAP {
        return illegal(format!("a tensor map must be in {window}, but this one is in {memory}"))
            .with_help(
                "pass the map as a `const __grid_constant__` parameter and do not copy it, or keep it in global memory",
            );
    }
    if (window, memory) == (Window::PEER_SHARED, Window::OWN_SHARED) {
        return illegal(
            "a bulk copy from shared to shared memory must go to another block, but this one stays in its own",
        )
        .with_help("move the block's own part with loads and stores");
    }
    let help = match memory {
        Window::PEER_SHARED => {
            "only `.shared::cluster` and generic loads, stores, atomics and arrivals, and copies to `.shared::cluster`, reach another block"
        }
        Window::CONSTANT => "constant memory is only read, with `ld.const` or a generic load",
        _ => "pass an address in that memory, or use an instruction that can reach this one",
    };
    // Naming the parameters, which are a part of the global window, would only distract.
    let window =
        if window.contains(Window::GLOBAL) { window.without(Window::PARAMETERS) } else { window };
    illegal(format!("the address is in {memory}, but the instruction needs one in {window}"))
        .with_help(help)
}
