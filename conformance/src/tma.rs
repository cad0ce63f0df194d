//! Replays the `tma_*` families, each record as one TMA instruction on the GPU executor.

use std::sync::LazyLock;

use serde::Deserialize;
use tilesim_isa::gpu::tma::{Im2col, Mode, Reduction, TensorMap, Tile, TmaType};
use tilesim_isa::gpu::{Address, Swizzle};
use tilesim_isa::target::H100;
use tilesim_ops::single::Script;

use crate::case::compare;
use crate::encode_tiled::list;
use crate::family::Record;
use crate::{Miss, Outcome};

const SHARED_BYTES: usize = 16384;
const STORE_BYTES: usize = 32768;
const REDUCE_BYTES: usize = 4096;
const BLANK: u8 = 0xa5;
/// In the order of [`TmaType::ALL`].
const TYPE_NAMES: [&str; 13] = [
    "u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32_ftz", "tf32",
    "tf32_ftz",
];

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let words = (1..=1u32 << 18).map(|count| count.wrapping_mul(0x9e37_79b1));
    words.flat_map(|word| (word ^ (word >> 16)).to_le_bytes()).collect()
});

#[derive(Default, Deserialize)]
struct Transfer {
    dtype: String,
    base: u32,
    dims: Vec<u64>,
    strides: Vec<u64>,
    #[serde(default)]
    r#box: Vec<u64>,
    elem_strides: Vec<u64>,
    swizzle: u64,
    oob_nan: bool,
    coords: Vec<i32>,
    smem_offset: u16,
    #[serde(skip)]
    pixels: Option<Pixels>,
}

/// What an im2col record has in place of `box`.
#[derive(Deserialize)]
struct Pixels {
    channels: u64,
    pixels: u64,
    lower: Vec<i16>,
    upper: Vec<i16>,
    offsets: Vec<u16>,
}

#[derive(Deserialize)]
struct Load {
    tx_bytes: u32,
}

#[derive(Deserialize)]
struct Reduce {
    op: String,
}

#[derive(Deserialize)]
struct Table {
    op: String,
    dtype: String,
    inputs: [String; 1],
    output: String,
}

pub(crate) fn load(record: &Record) -> Outcome {
    let pixels = (record.family() == "tma_im2col").then(|| record.parse()).transpose()?;
    let (copy, Load { tx_bytes }) = (Transfer { pixels, ..record.parse()? }, record.parse()?);
    let expected = record.row("smem_out", &[SHARED_BYTES], 1)?;
    compare("smem_out", &[SHARED_BYTES], expected.bytes(&[]), &copy.load(&PATTERN, tx_bytes)?)
}

pub(crate) fn store(record: &Record) -> Outcome {
    let expected = record.row("gmem_out", &[STORE_BYTES], 1)?;
    let actual = record.parse::<Transfer>()?.store(&[BLANK; STORE_BYTES], &PATTERN, None)?;
    compare("gmem_out", &[STORE_BYTES], expected.bytes(&[]), &actual)
}

pub(crate) fn reduce(record: &Record) -> Outcome {
    let Reduce { op } = record.parse()?;
    let named = Reduction::NAMED.into_iter().find(|(name, _)| *name == op);
    let (_, reduction) = named.ok_or_else(|| unknown("op", &op))?;
    let smem = record.row("smem_in", &[REDUCE_BYTES], 1)?;
    let gmem = record.row("gmem", &[2, REDUCE_BYTES], 1)?;
    let actual =
        record.parse::<Transfer>()?.store(gmem.bytes(&[0]), smem.bytes(&[]), Some(reduction))?;
    compare("gmem", &[REDUCE_BYTES], gmem.bytes(&[1]), &actual)
}

/// The table's words pass through a square box, as many at a time as shared memory holds.
pub(crate) fn convert(record: &Record) -> Outcome {
    let Table { op, dtype, inputs: [input], output } = record.parse()?;
    let (words, expected) = (record.array(&input)?, record.array(&output)?);
    let shape = [words.shape().first().map_or(1, |&rows| rows.max(1))];
    for (name, array) in [(&input, &words), (&output, &expected)] {
        array
            .expect(&shape, 4)
            .map_err(|cause| Miss::Damaged(format!("array `{name}` {cause}")))?;
    }
    let copy = Transfer {
        dtype,
        dims: vec![64, 64],
        strides: vec![256],
        r#box: vec![64, 64],
        elem_strides: vec![1, 1],
        coords: vec![0, 0],
        ..Transfer::default()
    };
    let mut actual = Vec::new();
    for part in words.bytes(&[]).chunks(SHARED_BYTES) {
        let copied = match op.as_str() {
            "load" => copy.load(&image(part), SHARED_BYTES as u32)?,
            "store" => copy.store(&image(&[]), part, None)?,
            _ => return Err(unknown("op", &op)),
        };
        actual.extend(copied[..part.len()].as_chunks().0.iter().map(|w| u32::from_le_bytes(*w)));
    }
    compare(&output, &shape, &expected.words(&[]), &actual)
}

impl Transfer {
    /// Returns shared memory.
    fn load(&self, gmem: &[u8], tx_bytes: u32) -> Result<Vec<u8>, Miss> {
        let (mut script, tile, shared) = self.prepare(gmem, &[])?;
        script.load_tile(shared, tile, None, tx_bytes);
        script.dump_shared(SHARED_BYTES as u32);
        Ok(script.run()?.pop().unwrap_or_default())
    }

    /// Returns global memory.
    fn store(&self, gmem: &[u8], smem: &[u8], op: Option<Reduction>) -> Result<Vec<u8>, Miss> {
        let (mut script, tile, shared) = self.prepare(gmem, smem)?;
        script.store_tile(tile, shared, op);
        Ok(script.run()?.swap_remove(0))
    }

    fn prepare(&self, gmem: &[u8], smem: &[u8]) -> Result<(Script, Tile, Address), Miss> {
        let mut script = Script::new(&H100, 1, 1, SHARED_BYTES as u32);
        let map = self.tensor_map(script.buffer("gmem", gmem.to_vec()))?;
        script.fill_shared(image(smem));
        let corner =
            self.coords.iter().map(|&at| script.constant(at.cast_unsigned().into())).collect();
        let mut tile = script.tile(&map, corner)?;
        if let Some(pixels) = &self.pixels {
            let offsets = pixels.offsets.iter().map(|&offset| script.constant(offset.into()));
            tile.mode = Mode::Im2col(offsets.collect());
        }
        let shared = script.shared(self.smem_offset.into());
        Ok((script, tile, shared))
    }

    fn tensor_map(&self, buffer: u64) -> Result<TensorMap, Miss> {
        let rank = self.dims.len();
        let dtype = TYPE_NAMES.iter().position(|&name| name == self.dtype);
        let dtype = TmaType::ALL[dtype.ok_or_else(|| unknown("dtype", &self.dtype))?];
        let swizzle = Swizzle::from_span(if self.swizzle == 0 { 16 } else { self.swizzle });
        list("coords", &self.coords, 0..rank)?;
        let mut map = TensorMap {
            sizes: list("dims", &self.dims, 0..rank)?,
            strides: list("strides", &self.strides, 1..rank)?,
            element_strides: list("elem_strides", &self.elem_strides, 0..rank)?,
            swizzle: swizzle.ok_or_else(|| unknown("swizzle", &self.swizzle.to_string()))?.into(),
            fills_nan: self.oob_nan,
            ..TensorMap::new(dtype, rank, buffer + u64::from(self.base))
        };
        let Some(Pixels { channels, pixels, lower, upper, offsets }) = &self.pixels else {
            return Ok(TensorMap { box_sizes: list("box", &self.r#box, 0..rank)?, ..map });
        };
        let spatial = || 0..rank.saturating_sub(2);
        list("offsets", offsets, spatial())?;
        let corner = |name, values| list(name, values, spatial()).map(|[w, h, d, ..]| [w, h, d]);
        map.box_sizes[0] = *channels;
        map.im2col = Some(Im2col {
            pixels: *pixels,
            lower: corner("lower", lower)?,
            upper: corner("upper", upper)?,
            is_wide: false,
        });
        Ok(map)
    }
}

/// Shared memory that starts with `bytes`, and is blank after them.
fn image(bytes: &[u8]) -> Vec<u8> {
    let mut image = bytes[..bytes.len().min(SHARED_BYTES)].to_vec();
    image.resize(SHARED_BYTES, BLANK);
    image
}

fn unknown(field: &str, value: &str) -> Miss {
    Miss::Damaged(format!("`{field}` cannot be {value:?}"))
}
