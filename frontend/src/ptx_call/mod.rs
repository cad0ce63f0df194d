//! A call of a PTX entry, as the CUDA driver would get it. docs/reference/formats.md has its JSON.

mod tensor_map;

use serde::{Deserialize, Deserializer, Serialize};
use tilesim_isa::Producer;
use tilesim_isa::number::Dtype;

pub use self::tensor_map::TensorMapParam;

/// A call of a PTX entry, as the CUDA driver would get it. [`Launch::of_ptx`](crate::Launch::of_ptx) adds the module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PtxCall {
    /// The name of an `.entry` in the module.
    pub entry: String,
    /// Blocks along x, y and z. Sizes that are left out are 1.
    pub grid: Vec<u32>,
    /// Threads along x, y and z. Sizes that are left out are 1.
    pub block: Vec<u32>,
    /// Blocks in a cluster along x, y and z. By default, what the entry asks for.
    #[serde(default)]
    pub cluster: Option<Vec<u32>>,
    /// Of dynamic shared memory.
    #[serde(default)]
    pub shared_bytes: u32,
    /// Whether all blocks are resident at once, as after `cuLaunchCooperativeKernel`. A grid that
    /// cannot be is refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cooperative: bool,
    /// Of a thread, as `ptxas` reports them. They limit how many blocks are resident.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registers: Option<u32>,
    /// One for each parameter of the entry, in order.
    #[serde(default)]
    pub params: Vec<Param>,
    /// What findings call the module, where it names no source of its own.
    #[serde(default)]
    pub file: Option<String>,
    /// Where the host has each of the launch's buffers, if pointers to them may be kept in memory.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<u64>,
    /// Which of the launch's buffers holds each variable of the module. By default they start afresh.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variables: Vec<usize>,
    /// Whether it is XLA's kind of call, whose buffers are as a Mosaic kernel's: there are inputs
    /// too, and an output without an alias starts unwritten.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fresh_outputs: bool,
    /// Whether the buffers are all the memory that the kernel can reach, so that a pointer to any
    /// other is an error.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub complete: bool,
    /// Whose compiler made the module, unless [`Launch::producer`](crate::Launch::producer) says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<Producer>,
    /// Of the JSON.
    #[serde(default = "first_version")]
    version: u32,
}

fn first_version() -> u32 {
    1
}

/// The value of one parameter. It must have the size that the entry declares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Param {
    /// For a parameter of 4 bytes that is not a float.
    S32(i32),
    /// For a parameter of 4 bytes that is not a float.
    U32(u32),
    /// For a parameter of 8 bytes that is not a float. A declared `.ptr` takes only 0.
    S64(i64),
    /// For a parameter of 8 bytes that is not a float. A declared `.ptr` takes only 0.
    U64(u64),
    /// For an `.f32` or a `.b32`.
    F32(f32),
    /// For an `.f64` or a `.b64`.
    F64(f64),
    /// As wide as the entry declares it.
    Int(i64),
    /// As wide as the entry declares it. It holds the bits of an `f64`, since JSON has no infinity.
    FloatBits(u64),
    /// Anything else that is passed by value. In a struct, it is not aligned.
    Bytes(Vec<u8>),
    /// A number of any type, by its bytes. In a struct, it is aligned to its size.
    Scalar(Vec<u8>),
    /// Its members in order, each at its alignment.
    Struct(Vec<Param>),
    /// A pointer to so many bytes of zeros. With 0, it is a null pointer.
    ScratchBytes(u64),
    /// The 128 bytes of a `CUtensorMap`.
    TensorMap(TensorMapParam),
    /// A pointer into an array that the caller provides, as one of the launch's outputs.
    #[serde(skip)]
    Buffer(Pointer),
}

/// A pointer to an array. Pointers that name one buffer share its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Pointer {
    /// The array's name, which findings use.
    pub buffer: String,
    /// Of the array's elements. Pointers to one buffer must agree on its width.
    pub dtype: Dtype,
    /// Of the whole array, which is dense and row-major. Pointers to one buffer must agree on it.
    pub shape: Vec<u64>,
    /// In bytes from the array's start, and at most its size.
    #[serde(default)]
    pub offset: u64,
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

    #[doc(hidden)]
    pub fn pointers(&self) -> Vec<&Pointer> {
        match self {
            Param::Buffer(pointer) | Param::TensorMap(TensorMapParam { base: pointer, .. }) => {
                vec![pointer]
            }
            Param::Struct(members) => members.iter().flat_map(Param::pointers).collect(),
            _ => Vec::new(),
        }
    }
}

impl Pointer {
    /// Points to the array's start.
    pub fn new(buffer: &str, dtype: Dtype, shape: &[u64]) -> Pointer {
        Pointer { buffer: buffer.to_owned(), dtype, shape: shape.to_vec(), offset: 0 }
    }
}

impl PtxCall {
    /// With no dynamic shared memory, and the cluster that the entry asks for.
    pub fn new(entry: &str, grid: &[u32], block: &[u32], params: Vec<Param>) -> PtxCall {
        let (entry, grid, block) = (entry.to_owned(), grid.to_vec(), block.to_vec());
        PtxCall {
            entry,
            grid,
            block,
            cluster: None,
            shared_bytes: 0,
            cooperative: false,
            registers: None,
            params,
            file: None,
            addresses: Vec::new(),
            variables: Vec::new(),
            fresh_outputs: false,
            complete: false,
            producer: None,
            version: first_version(),
        }
    }

    #[doc(hidden)]
    pub fn file(&self) -> &str {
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
