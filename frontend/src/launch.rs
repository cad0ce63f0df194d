//! Everything that describes one kernel launch, apart from its input bytes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tilesim_isa::gpu::{ElementLayout, Unwritten};
use tilesim_isa::number::Dtype;
use tilesim_isa::{Producer, Site, Target};

use crate::{Param, Pointer, PtxCall};

/// What JAX would have handed to the device compiler, or a PTX module with a call of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Launch {
    /// The chip to emulate. It decides whether `module` is read as a GPU's or a TPU's.
    pub target: Target,
    /// What messages call the kernel.
    pub name: String,
    /// The Mosaic module in MLIR's generic form, with locations; or the PTX.
    pub module: String,
    /// The call's operands in order. On a TPU, dynamic grid bounds come first.
    pub inputs: Vec<Array>,
    /// The call's results in order.
    pub outputs: Vec<Array>,
    /// Pairs of an input and the output that shares its memory.
    #[serde(default)]
    pub aliases: Vec<(usize, usize)>,
    /// The user's call of the kernel: the place of whatever has no line of its own.
    #[serde(default)]
    pub call_site: Site,
    /// The places of the module's functions by symbol, such as a TPU window's index map.
    #[serde(default)]
    pub function_sites: BTreeMap<String, Site>,
    /// Compiler parameters that are not in the module, such as `vmem_limit_bytes`.
    #[serde(default)]
    pub compiler_params: BTreeMap<String, serde_json::Value>,
    /// The axes of the enclosing `shard_map`, outermost first.
    #[serde(default)]
    pub mesh: Vec<MeshAxis>,
    /// Whether the devices of the mesh reach one another, and so must run together.
    #[serde(default)]
    pub communicates: bool,
    /// What findings call a GPU kernel's scratch buffers, which have no names in the module.
    #[serde(default)]
    pub scratch: Vec<Scratch>,
    /// Whose compiler made the module. By default it is Mosaic for MLIR, Triton for PTX that bears
    /// the marks of its compiler, and CUDA for other PTX.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<Producer>,
    /// Present if the module is PTX. Its buffers are then all `outputs`, unless JAX has made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ptx: Option<PtxCall>,
    /// Those of a GPU's outputs that start with contents, of which some are no values.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unwritten: BTreeMap<usize, Unwritten>,
}

/// A dense, row-major operand or result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Array {
    /// Types narrower than a byte are packed, low bits first.
    pub dtype: Dtype,
    /// In elements, outermost first. Under a `shard_map`, it is one device's part.
    pub shape: Vec<u64>,
    /// The kernel's own name for the reference.
    #[serde(default)]
    pub name: Option<String>,
    /// Where the caller pinned the array, in JAX's words; by default, main memory.
    #[serde(default)]
    pub memory_space: Option<String>,
}

/// One axis of a mesh of devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MeshAxis {
    /// As the `shard_map` calls it.
    pub name: String,
    /// How many devices lie along it.
    pub size: u64,
}

/// Names a part of a GPU's on-chip memory for findings. It allocates nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scratch {
    /// The kernel's own name for the reference.
    pub name: String,
    /// Decides the unit of `start` and `size`.
    pub memory: ScratchMemory,
    /// In bytes of dynamic shared memory, or in columns of tensor memory.
    pub start: u32,
    /// In the unit of `start`.
    pub size: u32,
    /// Without it, findings give no index into the buffer.
    #[serde(default)]
    pub layout: Option<ElementLayout>,
}

/// The memory in which a [`Scratch`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScratchMemory {
    /// A block's dynamic shared memory (SMEM).
    Shared,
    /// Blackwell's tensor memory (TMEM).
    Tensor,
}

impl Launch {
    /// The PTX, if that is what findings call `file`.
    #[doc(hidden)]
    pub fn own_text(&self, file: &str) -> Option<&str> {
        self.ptx.as_ref().filter(|call| call.file() == file).map(|_| &*self.module)
    }

    /// Its `outputs` are the call's buffers, in the order in which the parameters first name them.
    pub fn of_ptx(target: Target, module: String, call: PtxCall) -> Launch {
        let (mut outputs, mut names) = (Vec::new(), BTreeSet::new());
        for Pointer { buffer, dtype, shape, .. } in call.params.iter().flat_map(Param::pointers) {
            if names.insert(buffer) {
                let name = Some(buffer.clone());
                outputs.push(Array {
                    dtype: *dtype,
                    shape: shape.clone(),
                    name,
                    memory_space: None,
                });
            }
        }
        Launch {
            target,
            name: call.entry.clone(),
            module,
            inputs: Vec::new(),
            outputs,
            aliases: Vec::new(),
            call_site: Default::default(),
            function_sites: Default::default(),
            compiler_params: Default::default(),
            mesh: Vec::new(),
            communicates: false,
            scratch: Vec::new(),
            producer: call.producer,
            ptx: Some(call),
            unwritten: BTreeMap::new(),
        }
    }

    /// How many devices run the launch together.
    pub fn devices(&self) -> usize {
        let sizes = self.mesh.iter().filter(|_| self.communicates).map(|axis| axis.size as usize);
        sizes.fold(1, usize::saturating_mul)
    }

    /// Whether a GPU's last output holds its barrier semaphores, which last from launch to launch.
    pub(crate) fn has_barrier_semaphores(&self) -> bool {
        self.communicates && self.compiler_params.contains_key("collective_id")
    }

    /// Whether the kernel finds something in output number `output` when it starts.
    #[doc(hidden)]
    pub fn starts_defined(&self, output: usize) -> bool {
        self.ptx.as_ref().is_some_and(|call| !call.fresh_outputs)
            || self.aliases.iter().any(|pair| pair.1 == output)
            || (self.has_barrier_semaphores() && output + 1 == self.outputs.len())
    }

    /// The output that shares the memory of input number `input`.
    #[doc(hidden)]
    pub fn alias_of(&self, input: usize) -> Option<usize> {
        self.aliases.iter().find(|pair| pair.0 == input).map(|pair| pair.1)
    }
}
