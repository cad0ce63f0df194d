//! How a kernel finds the other GPUs of its mesh: XLA's collective metadata, or NVSHMEM's calls.

use tilesim_isa::gpu::address::PARAMETERS;
use tilesim_isa::gpu::alu::IntOp;
use tilesim_isa::gpu::memory::Transfer;
use tilesim_isa::gpu::{Address, Device, Space};

use super::host::Stage;
use super::{Lowered, Lowering, Scalar, attribute, exactly, unsupported};
use crate::Launch;
use crate::mlir::{Attribute, Operation};

/// The words of the metadata before its addresses. The first is the device's number.
const HEADER_WORDS: usize = 4;
/// Mosaic uses only differences between the addresses of one argument, so each argument's are
/// shifted by a multiple of this. A device number that is out of range then picks up an address of
/// another argument, and points nowhere instead of into the wrong buffer.
const ARGUMENT_SHIFT: u64 = 1 << 57;

/// The buffers of a launch as the host function gets them: all inputs, then all outputs.
fn arguments(launch: &Launch) -> impl Iterator<Item = usize> + Clone {
    let inputs = launch.inputs.len();
    (0..inputs + launch.outputs.len())
        .map(move |index| launch.alias_of(index).map_or(index, |output| inputs + output))
}

/// The header, each argument's address on each device, and each argument's multimem address.
fn metadata(launch: &Launch, device: Device) -> Vec<u8> {
    let shifted = arguments(launch).zip((0u64..).map(|at| at.wrapping_mul(ARGUMENT_SHIFT)));
    let on_devices = shifted.clone().flat_map(|(buffer, shift)| {
        (0..device.count).map(move |peer| device.base(peer, buffer).wrapping_add(shift))
    });
    let multicast =
        shifted.map(|(buffer, shift)| device.multicast_base(buffer).wrapping_add(shift));
    let mut header = [0; HEADER_WORDS];
    header[0] = device.index as u64;
    header.into_iter().chain(on_devices).chain(multicast).flat_map(u64::to_le_bytes).collect()
}

/// A tensor map is built even for a copy that this device never starts, so an address on a device
/// that does not exist must be one that the driver takes.
pub(super) fn mappable(address: u64) -> u64 {
    if address < ARGUMENT_SHIFT { address } else { Device::NOWHERE }
}

impl Lowering<'_, '_> {
    /// The table that the runtime passes to the host function.
    pub(super) fn argument_table(&mut self, launch: &Launch) -> Lowered<u64> {
        let device = self.builder.device;
        let mut table: Vec<u64> =
            arguments(launch).map(|buffer| device.base(device.index, buffer)).collect();
        if launch.communicates {
            // The kernel loads its copy, so that arithmetic on a device's number is never folded.
            self.host.parameters = metadata(launch, device);
            let on_host = self.host.allocate_with(&self.host.parameters.clone())?;
            let barrier_semaphores = launch.has_barrier_semaphores().then(|| table.pop()).flatten();
            table.extend([PARAMETERS, on_host].into_iter().chain(barrier_semaphores));
        }
        self.host.allocate_with(&table.into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>())
    }

    pub(super) fn nvshmem_call(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let (device, arguments) = (self.builder.device, self.scalars(&op.operands)?);
        let own_base = device.base(device.index, 0);
        Ok(vec![match attribute(op, "callee", Attribute::string)?.as_str() {
            "nvshmem_my_pe" if self.host.stage == Stage::Kernel && device.count > 1 => {
                let base = self.builder.constant(PARAMETERS, 64).reg;
                let address = Address::new(Space::Generic, base, None);
                let transfer = Transfer::weak(4, 4);
                self.builder.load(None, address, transfer)[0]
            }
            "nvshmem_my_pe" => self.builder.constant(device.index as u64, 32),
            "nvshmem_ptr" => {
                let &[address, peer] = exactly(&arguments, "arguments")?;
                let (peer, first) = (self.builder.resize_signed(peer, 64), device.base(0, 0));
                let distance = self.builder.int_with(IntOp::Mul, peer, device.base(1, 0) - first);
                let on_first = self.builder.int_with(IntOp::Sub, address, own_base - first);
                self.builder.int(IntOp::Add, on_first, distance)
            }
            "nvshmemx_mc_ptr" => {
                let &[_team, address] = exactly(&arguments, "arguments")?;
                self.builder.int_with(IntOp::Add, address, device.multicast_base(0) - own_base)
            }
            callee => return unsupported(format!("calls of `{callee}`")),
        }])
    }
}
