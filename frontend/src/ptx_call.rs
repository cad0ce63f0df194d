//! A call of a PTX entry, as the CUDA driver would get it. docs/ptx.md has its JSON.

use serde::{Deserialize, Deserializer, Serialize};
use tilesim_isa::Target;
use tilesim_isa::number::Dtype;

use crate::{Array, Launch};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PtxCall {
    pub entry: String,
    /// Blocks along x, y and z. Sizes that are left out are 1.
    pub grid: Vec<u32>,
    pub block: Vec<u32>,
    /// By default, what the entry asks for.
    #[serde(default)]
    pub cluster: Option<Vec<u32>>,
    /// Of dynamic shared memory.
    #[serde(default)]
    pub shared_bytes: u32,
    #[serde(default)]
    pub params: Vec<Param>,
    /// What findings call the module, where it names no source of its own.
    #[serde(default)]
    pub file: Option<String>,
    /// Of the JSON.
    #[serde(default = "first_version")]
    version: u32,
}

fn first_version() -> u32 {
    1
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Param {
    S32(i32),
    U32(u32),
    S64(i64),
    U64(u64),
    F32(f32),
    F64(f64),
    /// As wide as the entry declares it.
    Int(i64),
    /// As wide as the entry declares it. It holds the bits of an `f64`, since JSON has no infinity.
    FloatBits(u64),
    /// Anything else that is passed by value, such as a struct.
    Bytes(Vec<u8>),
    /// A pointer to so many zeros.
    ScratchBytes(u64),
    TensorMap(TensorMapParam),
    #[serde(skip)]
    Buffer(Pointer),
}

/// A pointer to an array. Pointers that name one buffer share its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Pointer {
    pub buffer: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// In bytes.
    #[serde(default)]
    pub offset: u64,
}

/// A tiled `CUtensorMap`, passed by value. Its lists have the outermost dimension first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct TensorMapParam {
    pub base: Pointer,
    #[serde(rename = "box")]
    pub box_shape: Vec<u64>,
    /// By default, that of `base`.
    #[serde(default)]
    pub shape: Option<Vec<u64>>,
    /// In bytes, for all but the last dimension. By default the tensor is dense.
    #[serde(default)]
    pub strides: Option<Vec<u64>>,
    /// In bytes. Both 0 and 16 are none.
    #[serde(default)]
    pub swizzle: u64,
    #[serde(default)]
    pub fill_nan: bool,
    /// A `CUtensorMapDataType`. By default it follows from the type of `base`.
    #[serde(default)]
    pub element_type: Option<u32>,
}

impl Serialize for Param {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Param::Buffer(pointer) => pointer.serialize(serializer),
            other => Param::serialize(other, serializer),
        }
    }
}

/// A buffer's fields stand by themselves, and every other kind is an object of one key.
impl<'de> Deserialize<'de> for Param {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = serde_json::Map::deserialize(deserializer)?;
        let is_buffer = fields.len() != 1 || fields.contains_key("buffer");
        let value = serde_json::Value::Object(fields);
        let param = if is_buffer {
            Pointer::deserialize(value).map(Param::Buffer)
        } else {
            Param::deserialize(value)
        };
        param.map_err(serde::de::Error::custom)
    }
}

impl Param {
    /// A pointer to the start of an array.
    pub fn buffer(name: &str, dtype: Dtype, shape: &[u64]) -> Param {
        Param::Buffer(Pointer::new(name, dtype, shape))
    }

    pub fn pointer(&self) -> Option<&Pointer> {
        match self {
            Param::Buffer(pointer) | Param::TensorMap(TensorMapParam { base: pointer, .. }) => {
                Some(pointer)
            }
            _ => None,
        }
    }
}

impl Pointer {
    pub fn new(buffer: &str, dtype: Dtype, shape: &[u64]) -> Pointer {
        Pointer { buffer: buffer.to_owned(), dtype, shape: shape.to_vec(), offset: 0 }
    }
}

impl TensorMapParam {
    pub fn new(base: Pointer, box_shape: &[u64]) -> TensorMapParam {
        let box_shape = box_shape.to_vec();
        TensorMapParam {
            base,
            box_shape,
            shape: None,
            strides: None,
            swizzle: 0,
            fill_nan: false,
            element_type: None,
        }
    }
}

impl PtxCall {
    pub fn new(entry: &str, grid: &[u32], block: &[u32], params: Vec<Param>) -> PtxCall {
        let (entry, grid, block) = (entry.to_owned(), grid.to_vec(), block.to_vec());
        PtxCall {
            entry,
            grid,
            block,
            cluster: None,
            shared_bytes: 0,
            params,
            file: None,
            version: first_version(),
        }
    }

    pub(crate) fn file(&self) -> &str {
        self.file.as_deref().unwrap_or("<ptx>")
    }

    pub(crate) fn check_version(&self) -> Result<(), String> {
        match self.version {
            1 => Ok(()),
            other => Err(format!(
                "the launch has format version {other}, but this tilesim reads version 1"
            )),
        }
    }
}

impl Launch {
    /// The PTX, if that is what findings call `file`.
    #[doc(hidden)]
    pub fn own_text(&self, file: &str) -> Option<&str> {
        self.ptx.as_ref().filter(|call| call.file() == file).map(|_| &*self.module)
    }

    /// Its `outputs` are the call's buffers, in the order in which the parameters first name them.
    pub fn of_ptx(target: Target, module: String, call: PtxCall) -> Launch {
        let (mut outputs, mut names) = (Vec::new(), std::collections::BTreeSet::new());
        for Pointer { buffer, dtype, shape, .. } in call.params.iter().filter_map(Param::pointer) {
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
            ptx: Some(call),
        }
    }
}
