//! Replays the `ptx_*` families, whose records are each the body of the kernel in `snippet.ptx`.

use serde::Deserialize;
use serde_json::{Value, json};
use tilesim_emulator::{Kind, Report, Stop};
use tilesim_frontend::PtxCall;

use crate::case::compare;
use crate::family::Record;
use crate::{Array, Miss, Outcome, launch};

#[derive(Deserialize)]
struct Snippet {
    ptx: String,
    grid: u32,
    block: u32,
    src: String,
    dst: String,
    #[serde(default)]
    n: u32,
    map: Option<Map>,
    #[serde(default)]
    undefined: bool,
    stop: Option<String>,
    dst_after: Option<String>,
}

/// Lists have the innermost dimension first.
#[derive(Deserialize)]
struct Map {
    buffer: String,
    element_type: u32,
    dims: Vec<u64>,
    strides: Vec<u64>,
    elem_strides: Vec<u64>,
    r#box: Option<Vec<u64>>,
    im2col: Option<Pixels>,
    interleave: u64,
    swizzle: u64,
}

#[derive(Deserialize)]
struct Pixels {
    channels: u64,
    pixels: u64,
    lower: Vec<i16>,
    upper: Vec<i16>,
}

pub(crate) fn replay(record: &Record) -> Outcome {
    let snippet: Snippet = record.parse()?;
    let (src, dst) = (record.array(&snippet.src)?, record.array(&snippet.dst)?);
    let module = include_str!("snippet.ptx").replace("BODY", &snippet.ptx);
    let call = snippet.call(&src, &dst)?;
    let launch = launch::of(module, &call);
    let (mut buffers, mut report) =
        ([src, dst].map(|it| it.bytes(&[]).to_vec()), Report::default());
    let program = launch::lower(&launch, &call)?;
    let ended = launch::run(program, &mut buffers, &mut report);
    let differs = |text: &str| Err(Miss::Differs(text.into()));
    match (ended, snippet.stop.as_deref(), &snippet.dst_after) {
        (Err(Stop::Finding(_)), ..) if snippet.undefined => Ok(()),
        (Err(Stop::Finding(finding)), Some("hang"), _) if finding.kind == Kind::Deadlock => Ok(()),
        (Err(stop), ..) => Err(stop.into()),
        (Ok(()), Some(stop), _) => differs(&format!("the kernel ends, but the chip gave {stop}")),
        (Ok(()), None, None) => Err(Miss::Damaged("it has neither `stop` nor `dst_after`".into())),
        (Ok(()), ..) if snippet.undefined && report.findings.is_empty() => {
            differs("the result is undefined, but tilesim has no finding")
        }
        (Ok(()), None, Some(name)) => {
            let expected = record.array(name)?;
            let shape = [expected.shape(), &[expected.element_bytes()]].concat();
            compare("the bytes of dst", &shape, expected.bytes(&[]), &buffers[1])
        }
    }
}

impl Snippet {
    fn call(&self, src: &Array, dst: &Array) -> Result<PtxCall, Miss> {
        let pointer = |name: &str| {
            let bytes = if name == "src" { src } else { dst }.bytes(&[]).len();
            json!({"buffer": name, "dtype": "uint8", "shape": [bytes]})
        };
        let map = match &self.map {
            Some(map) => map.param(pointer(&map.buffer)),
            None => json!({"bytes": vec![0; 128]}),
        };
        let call = json!({
            "entry": "snippet",
            "grid": [self.grid],
            "block": [self.block],
            "params": [pointer("src"), pointer("dst"), {"u32": self.n}, map],
        });
        serde_json::from_value(call).map_err(|cause| Miss::Damaged(cause.to_string()))
    }
}

impl Map {
    fn param(&self, base: Value) -> Value {
        fn outermost_first<T: Copy>(list: &[T]) -> Vec<T> {
            list.iter().rev().copied().collect()
        }
        let im2col = self.im2col.as_ref();
        let pixels = im2col.map(|it| vec![it.pixels, it.channels]);
        json!({"tensor_map": {
            "base": base,
            "box": pixels.or(self.r#box.as_deref().map(outermost_first)),
            "shape": outermost_first(&self.dims),
            "strides": outermost_first(&self.strides),
            "element_strides": outermost_first(&self.elem_strides),
            "swizzle": self.swizzle,
            "interleave": self.interleave,
            "element_type": self.element_type,
            "lower_corner": im2col.map(|it| outermost_first(&it.lower)),
            "upper_corner": im2col.map(|it| outermost_first(&it.upper)),
        }})
    }
}
