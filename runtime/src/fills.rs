//! Follows unwritten elements through a host that moves and reuses its buffers unseen, as XLA does.
//!
//! They hold a fill, which says where they were left unwritten. Copies keep it, and writes end it.
//! A float's fill is a signalling NaN, which no arithmetic gives or keeps.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use tilesim_isa::Site;
use tilesim_isa::gpu::Stretch;
use tilesim_isa::number::{Dtype, Float};

use crate::{Array, Buffers, Launch};

/// How many fills a type has. The last is shared by all lines that come too late for another.
const NUMBERS: u8 = 32;
/// Fewer bytes in a row could be a fill by chance.
const MIN_BYTES: usize = 8;
/// Bounds the memory for one buffer. What lies beyond counts as defined.
const MAX_STRETCHES: usize = 1 << 18;

/// The bits of fill `number`, and their size in bytes. Narrow integers have no value to spare.
fn word(dtype: Dtype, number: u8) -> Option<(u64, usize)> {
    let number = u64::from(number % NUMBERS);
    Some(match dtype {
        Dtype::Float(Float::F64) | Dtype::Int(64) | Dtype::Uint(64) => {
            (0xfff5_a5c3_96e1_7b00 | number, 8)
        }
        Dtype::Float(Float::F32) | Dtype::Int(32) | Dtype::Uint(32) => (0xffa5_c300 | number, 4),
        Dtype::Float(Float::Bf16) => (0xffa0 | number, 2),
        Dtype::Float(Float::F16) => (0xfda0 | number, 2),
        // It has two NaNs, so the signs of eight spell the number.
        Dtype::Float(Float::E4m3) => {
            let signs = (0..5).fold(0, |signs, at| signs | (number >> at & 1) << (8 * at + 7));
            (0xff7f_ff7f_7f7f_7f7f | signs, 8)
        }
        _ => return None,
    })
}

fn read(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fill {
    dtype: Dtype,
    number: u8,
    /// Unknown for the fill that is shared.
    site: Site,
    /// The one that is called there, unless that line only allocates.
    kernel: Option<String>,
}

impl Fill {
    fn origin(&self) -> Arc<str> {
        match (&self.site, &self.kernel) {
            (site, _) if !site.is_known() => "was left unwritten before this launch".into(),
            (site, None) => format!("was allocated at {site}, and never written").into(),
            (site, Some(name)) => {
                format!("was left unwritten by the kernel `{name}`, called at {site}").into()
            }
        }
    }
}

/// The fills that one program has been given. No other bits are looked for.
#[derive(Default)]
pub struct Fills(Mutex<Vec<Fill>>);

impl Fills {
    fn given(&self) -> MutexGuard<'_, Vec<Fill>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn all(&self) -> Vec<Fill> {
        self.given().clone()
    }

    /// The bytes to repeat over memory that `site` leaves unwritten, if its type can be followed.
    pub fn for_line(&self, dtype: Dtype, site: &Site, kernel: Option<&str>) -> Option<Vec<u8>> {
        let (family, mut given) = (word(dtype, 0)?, self.given());
        let holder = |number: u8| {
            given.iter().find(|it| it.number == number && word(it.dtype, 0) == Some(family))
        };
        let is_same = |it: &Fill| it.site == *site && it.kernel.as_deref() == kernel;
        // Starting from the line makes it rare that an array from an earlier program blames another.
        let shared = NUMBERS - 1;
        let first = (site.line % u32::from(shared)) as u8;
        let mut own = (first..shared).chain(0..first);
        let number = own.find(|&number| holder(number).is_none_or(is_same)).unwrap_or(shared);
        if holder(number).is_none() {
            let site = if number == shared { Site::default() } else { site.clone() };
            given.push(Fill { dtype, number, site, kernel: kernel.map(str::to_owned) });
        }
        word(dtype, number).map(|(word, size)| word.to_le_bytes()[..size].to_vec())
    }

    /// Gives a launch's own fill to the poison in those parts of its outputs that it has left unwritten.
    pub(crate) fn leave(
        &self,
        launch: &Launch,
        outputs: &mut [&mut [u8]],
        unwritten: &[(usize, Range<usize>)],
    ) {
        for parts in unwritten.chunk_by(|one, other| one.0 == other.0) {
            let output = parts[0].0;
            let dtype = launch.outputs[output % launch.outputs.len()].dtype;
            let Some(family) = Family::of(dtype) else { continue };
            // A conversion may have changed a NaN's bits.
            let is_poison = |element: &[u8]| {
                element.iter().all(|&byte| byte == u8::MAX) || dtype.decode(read(element)).is_nan()
            };
            let (mut fill, size) = (None, family.size);
            for (_, part) in parts {
                let whole = part.start.next_multiple_of(size)..part.end;
                for word in
                    outputs[output].get_mut(whole).unwrap_or_default().chunks_exact_mut(size)
                {
                    if !family.has(read(word))
                        && word.chunks(dtype.bits() as usize / 8).all(is_poison)
                    {
                        let new = || self.for_line(dtype, &launch.call_site, Some(&launch.name));
                        fill.get_or_insert_with(new).iter().for_each(|it| word.copy_from_slice(it));
                    }
                }
            }
        }
    }
}

/// All the fills that a type can have.
struct Family {
    first: u64,
    /// The bits in which they differ.
    varying: u64,
    size: usize,
}

impl Family {
    fn of(dtype: Dtype) -> Option<Family> {
        let ((first, size), (last, _)) = (word(dtype, 0)?, word(dtype, NUMBERS - 1)?);
        Some(Family { first, varying: first ^ last, size })
    }

    #[inline]
    fn has(&self, word: u64) -> bool {
        word & !self.varying == self.first
    }
}

/// Where a launch's buffers hold any of `fills`, as [`crate::Options`] takes it.
pub(crate) fn find(fills: &[Fill], launch: &Launch, buffers: &Buffers) -> Arc<[Vec<Stretch>]> {
    if fills.is_empty() {
        return Arc::default();
    }
    let [inputs, outputs] = crate::kernel::defined(launch, buffers);
    let outputs = launch.outputs.iter().cycle().zip(outputs);
    let all = outputs.chain(launch.inputs.iter().cycle().zip(inputs));
    all.map(|(array, bytes)| stretches(fills, array, bytes)).collect()
}

fn stretches(fills: &[Fill], array: &Array, bytes: &[u8]) -> Vec<Stretch> {
    let Some(family) = Family::of(array.dtype) else { return Vec::new() };
    let words = fills.iter().filter_map(|it| Some((word(it.dtype, it.number)?.0, it.origin())));
    let known: Vec<_> = words.filter(|it| family.has(it.0)).collect();
    match family.size {
        _ if known.is_empty() => Vec::new(),
        2 => scan::<2>(&family, &known, bytes),
        4 => scan::<4>(&family, &known, bytes),
        _ => scan::<8>(&family, &known, bytes),
    }
}

fn scan<const N: usize>(family: &Family, known: &[(u64, Arc<str>)], bytes: &[u8]) -> Vec<Stretch> {
    let (words, mut next, mut found) = (bytes.as_chunks::<N>().0, 0, Vec::new());
    while found.len() < MAX_STRETCHES
        && let Some(skipped) = words[next..].iter().position(|word| family.has(read(word)))
    {
        let start = next + skipped;
        next = start + words[start..].iter().take_while(|&word| *word == words[start]).count();
        if (next - start) * N >= MIN_BYTES
            && let Some((_, origin)) = known.iter().find(|it| it.0 == read(&words[start]))
        {
            found.push(Stretch { bytes: start * N..next * N, origin: Arc::clone(origin) });
        }
    }
    found
}
