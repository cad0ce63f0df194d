//! A kernel of a loaded module, with the attributes that a program can set.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use tilesim_frontend::gpu::Signature;
use tilesim_isa::gpu::LANES;
use tilesim_isa::gpu::occupancy::{resident_blocks, warps_by_registers};
use tilesim_isa::target::Gpu;

use crate::error::Error;
use crate::module::Module;

/// What a kernel may have without asking for more.
pub(super) const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// What the assembler gives a thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Resources {
    pub registers: u32,
    pub local_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub max_dynamic_shared_bytes: u32,
    pub allows_large_clusters: bool,
    /// The sizes that a launch's clusters have by default. They are 0 if there are none.
    pub cluster: [u32; 3],
    /// These two change nothing here.
    pub carveout: i32,
    pub cluster_policy: i32,
}

pub struct Function {
    pub module: Arc<Module>,
    pub symbol: String,
    /// For people.
    pub name: String,
    pub signature: Signature,
    pub(super) chip: &'static Gpu,
    /// It takes the assembler's time, so only what needs it asks.
    resources: LazyLock<Option<Resources>, Box<dyn FnOnce() -> Option<Resources> + Send>>,
    attributes: Mutex<Attributes>,
}

impl Function {
    pub fn new(
        module: Arc<Module>,
        [symbol, name]: [String; 2],
        chip: &'static Gpu,
        assemble: Box<dyn FnOnce() -> Option<Resources> + Send>,
    ) -> Result<Function, Error> {
        let signature = module.ptx().signature(&symbol)?;
        let attributes = Mutex::new(Attributes {
            max_dynamic_shared_bytes: DEFAULT_SHARED_BYTES
                .saturating_sub(signature.static_shared_bytes),
            allows_large_clusters: false,
            cluster: signature.cluster.unwrap_or_default(),
            carveout: -1,
            cluster_policy: 0,
        });
        Ok(Function {
            module,
            symbol,
            name,
            signature,
            chip,
            resources: LazyLock::new(assemble),
            attributes,
        })
    }

    pub fn attributes(&self) -> Attributes {
        self.change_attributes(|attributes| *attributes)
    }

    pub fn change_attributes<T>(&self, change: impl FnOnce(&mut Attributes) -> T) -> T {
        change(&mut self.attributes.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// `None` if there is no assembler to ask.
    pub fn resources(&self) -> Option<Resources> {
        *self.resources
    }

    pub(super) fn registers(&self) -> Option<u32> {
        self.resources().map(|it| it.registers.clamp(1, 255))
    }

    /// The largest block that can be launched.
    pub fn max_threads(&self) -> u32 {
        let by_registers = self.registers().map(|it| warps_by_registers(it) * LANES as u32);
        [by_registers, self.signature.max_threads]
            .into_iter()
            .flatten()
            .fold(self.chip.threads_per_block, u32::min)
    }

    /// On one multiprocessor.
    pub fn resident_blocks(&self, threads: u32, dynamic_shared_bytes: usize) -> u32 {
        if dynamic_shared_bytes > self.attributes().max_dynamic_shared_bytes as usize {
            return 0;
        }
        let shared_bytes = self.signature.static_shared_bytes + dynamic_shared_bytes as u32;
        resident_blocks(self.chip, threads, shared_bytes, self.registers())
    }

    /// The most blocks that a cluster may have.
    pub fn max_cluster(&self) -> u32 {
        const PORTABLE: u32 = 8;
        let most = self.chip.blocks_per_cluster;
        if self.attributes().allows_large_clusters { most } else { most.min(PORTABLE) }
    }
}
