//! Reads the two files of a family of records: `NAME.jsonl` and `NAME.npz`.

use std::error::Error;
use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use npyz::{DType, Order, TypeChar};
use serde::de::DeserializeOwned;
use tilesim_isa::host_shape;
use zip::ZipArchive;

/// No array is read beyond this size, whatever its archive claims.
const MAX_ARRAY_BYTES: u64 = 1 << 28;

type Cause = Box<dyn Error + Send + Sync>;

/// A file that is missing or is not in its format.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct ReadError {
    path: PathBuf,
    cause: Cause,
}

impl ReadError {
    pub(crate) fn new(path: &Path, cause: impl Into<Cause>) -> Self {
        ReadError { path: path.to_owned(), cause: cause.into() }
    }
}

/// One record for each line that is not blank.
pub fn read_json_lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, ReadError> {
    let text = fs::read_to_string(path).map_err(|cause| ReadError::new(path, cause))?;
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    let parse = |(line, number): (&str, usize)| {
        serde_json::from_str(line)
            .map_err(|cause| ReadError::new(path, format!("line {number}: {cause}")))
    };
    lines.map(parse).collect()
}

/// An open `.npz` file.
pub(crate) struct Arrays {
    path: PathBuf,
    archive: ZipArchive<BufReader<File>>,
}

/// Unsigned integers or byte strings, little-endian and in C order.
#[derive(Clone, Debug)]
pub(crate) struct Array {
    shape: Vec<usize>,
    element_bytes: usize,
    bytes: Vec<u8>,
}

impl Arrays {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let file = File::open(path).map_err(|cause| ReadError::new(path, cause))?;
        let archive =
            ZipArchive::new(BufReader::new(file)).map_err(|cause| ReadError::new(path, cause))?;
        Ok(Arrays { path: path.to_owned(), archive })
    }

    pub fn get(&mut self, name: &str) -> Result<Array, ReadError> {
        self.read(name)
            .map_err(|cause| ReadError::new(&self.path, format!("array `{name}`: {cause}")))
    }

    /// Every array, with its name.
    pub(crate) fn all(&mut self) -> impl Iterator<Item = (String, Result<Array, ReadError>)> {
        let names = self.archive.file_names().flatten();
        let names: Vec<_> =
            names.filter_map(|n| n.strip_suffix(".npy").map(String::from)).collect();
        names.into_iter().map(|name| (name.clone(), self.get(&name)))
    }

    fn read(&mut self, name: &str) -> Result<Array, Cause> {
        let mut file = self.archive.by_name(&format!("{name}.npy"))?.take(MAX_ARRAY_BYTES);
        let header = npyz::NpyHeader::from_reader(&crate::npy_header(&mut file)?[..])?;
        let element_bytes = match header.dtype() {
            DType::Plain(plain)
                if matches!(plain.type_char(), TypeChar::Uint | TypeChar::ByteStr)
                    && plain.endianness() != npyz::Endianness::Big
                    && header.order() == Order::C =>
            {
                plain.size_field() as usize
            }
            _ => return Err("not little-endian unsigned integers or bytes in C order".into()),
        };
        let shape = host_shape(header.shape());
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let expected = shape.iter().try_fold(element_bytes, |bytes, &size| bytes.checked_mul(size));
        if element_bytes == 0 || expected != Some(bytes.len()) {
            return Err(format!("{} bytes do not make the shape {shape:?}", bytes.len()).into());
        }
        Ok(Array { shape, element_bytes, bytes })
    }
}

impl Array {
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Says what the array is, if it is not of this shape and element size.
    pub(crate) fn expect(&self, shape: &[usize], element_bytes: usize) -> Result<(), String> {
        if (self.shape(), self.element_bytes) == (shape, element_bytes) {
            return Ok(());
        }
        let Array { shape: actual, element_bytes: bytes, .. } = self;
        Err(format!("is {actual:?} of {bytes} bytes, not {shape:?} of {element_bytes}"))
    }

    /// `array[index]`, if there is one.
    pub(crate) fn row(&self, index: usize) -> Option<Array> {
        let (&rows, shape) = self.shape.split_first()?;
        let bytes = (index < rows).then(|| self.bytes(&[index]).to_vec())?;
        Some(Array { shape: shape.to_vec(), element_bytes: self.element_bytes, bytes })
    }

    /// The bytes of `array[index]`, where `index` covers the leading axes.
    ///
    /// # Panics
    ///
    /// If `index` is outside the shape.
    pub fn bytes(&self, index: &[usize]) -> &[u8] {
        index.iter().enumerate().fold(&self.bytes, |bytes, (axis, &at)| {
            assert!(at < self.shape[axis], "{index:?} is outside {:?}", self.shape);
            let size = bytes.len() / self.shape[axis];
            &bytes[at * size..][..size]
        })
    }

    pub fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    /// The low 64 bits of every element.
    pub fn elements(&self) -> Vec<u64> {
        let value = |bytes: &[u8]| bytes.iter().rfold(0, |all, &byte| all << 8 | u64::from(byte));
        self.bytes.chunks(self.element_bytes).map(value).collect()
    }

    /// The low 32 bits of each element of `array[index]`.
    pub fn words(&self, index: &[usize]) -> Vec<u32> {
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
        self.bytes(index).chunks(self.element_bytes).map(word).collect()
    }
}
