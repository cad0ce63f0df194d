//! The cores of a launch. They are numbered device after device, and a subcore counts as a core.

use tilesim_isa::tpu::Subcores;

use crate::{Actor, Fault, Kind};

#[derive(Clone, Copy, Debug)]
pub(super) struct Topology {
    /// The place in the mesh of the first device, which is 0 if there are several.
    pub first_device: u32,
    pub devices: u32,
    pub cores_per_device: u32,
    pub subcores: Option<Subcores>,
}

impl Topology {
    pub const ONE_CORE: Topology =
        Topology { first_device: 0, devices: 1, cores_per_device: 1, subcores: None };

    pub fn cores(self) -> u32 {
        self.devices * self.cores_per_device
    }

    pub fn device_of(self, core: u32) -> u32 {
        core / self.cores_per_device
    }

    pub fn within_device(self, core: u32) -> u32 {
        core % self.cores_per_device
    }

    /// How many share a SparseCore. It is 1 on TensorCores.
    fn siblings(self) -> u32 {
        self.subcores.map_or(1, Subcores::per_core)
    }

    /// The first subcore of the same SparseCore.
    pub fn first_sibling(self, core: u32) -> u32 {
        core - core % self.siblings()
    }

    pub fn actor(self, core: u32, grid_step: Vec<u64>) -> Actor {
        let (own, siblings) = (self.within_device(core), self.siblings());
        let actor = match self.subcores {
            Some(Subcores { has_scalar, .. }) => Actor::Subcore {
                core: own / siblings,
                subcore: (own % siblings).checked_sub(has_scalar.into()),
            },
            None => Actor::Core { core: own, grid_step },
        };
        self.place(actor, self.device_of(core))
    }

    pub fn place(self, mut actor: Actor, device: u32) -> Actor {
        if self.devices > 1 {
            actor.place_on(device as usize);
        }
        actor
    }

    /// The core that `own` means by a device's place in the mesh, a core's in that device, and a
    /// vector subcore's in that core.
    pub fn peer(
        self,
        own: u32,
        [device, core, subcore]: [Option<i64>; 3],
        is_scalar: bool,
    ) -> Result<u32, Fault> {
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
        let (siblings, vector) = (self.siblings(), self.subcores.map_or(0, |it| it.vector));
        let core = core.map_or(Ok(self.within_device(own) / siblings), |index| {
            within("core", index, 0, self.cores_per_device / siblings)
        })?;
        let sibling = match subcore {
            Some(index) => siblings - vector + within("subcore", index, 0, vector)?,
            None if is_scalar && siblings == vector => {
                return Err(Fault::unsupported(
                    "a signal to a scalar subcore that runs no function",
                ));
            }
            None if is_scalar => 0,
            None => own % siblings,
        };
        Ok(device * self.cores_per_device + core * siblings + sibling)
    }
}
