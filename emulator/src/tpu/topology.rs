//! The cores of a launch. They are numbered device after device.

use crate::{Actor, Fault, Kind};

#[derive(Clone, Copy, Debug)]
pub(super) struct Topology {
    /// The place in the mesh of the first device, which is 0 if there are several.
    pub first_device: u32,
    pub devices: u32,
    pub cores_per_device: u32,
}

impl Topology {
    pub const ONE_CORE: Topology = Topology { first_device: 0, devices: 1, cores_per_device: 1 };

    pub fn cores(self) -> u32 {
        self.devices * self.cores_per_device
    }

    pub fn device_of(self, core: u32) -> u32 {
        core / self.cores_per_device
    }

    pub fn within_device(self, core: u32) -> u32 {
        core % self.cores_per_device
    }

    pub fn actor(self, core: u32, grid_step: Vec<u64>) -> Actor {
        self.place(Actor::Core { core: self.within_device(core), grid_step }, self.device_of(core))
    }

    pub fn place(self, mut actor: Actor, device: u32) -> Actor {
        if self.devices > 1 {
            actor.place_on(device as usize);
        }
        actor
    }

    /// The core that `own` means by a device's place in the mesh and a core's in that device.
    pub fn peer(self, own: u32, device: Option<i64>, core: Option<i64>) -> Result<u32, Fault> {
        let within = |what: &str, index: i64, first: u32, count: u32| {
            let range = first..first + count;
            match u32::try_from(index) {
                Ok(index) if range.contains(&index) => Ok(index - first),
                _ => Err(Fault::new(
                    Kind::OutOfBounds,
                    format!("there is no {what} {index}: the kernel runs on {what}s {range:?}"),
                )
                .with_help("wrap a neighbour's index with `lax.rem(index + size, size)`")),
            }
        };
        let device = device.map_or(Ok(self.device_of(own)), |index| {
            within("device", index, self.first_device, self.devices)
        })?;
        let core = core.map_or(Ok(self.within_device(own)), |index| {
            within("core", index, 0, self.cores_per_device)
        })?;
        Ok(device * self.cores_per_device + core)
    }
}
