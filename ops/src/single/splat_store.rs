//! Runs a splat store as the stores of one warpgroup.

use crate::config::Check;
use crate::config::splat_store::{SplatStore, SplatStoreError};
use tilesim_isa::gpu::alu::{AluOp, IntOp};
use tilesim_isa::gpu::memory::{MemoryOp, Transfer};
use tilesim_isa::gpu::{Address, Op, Space, Special};
use tilesim_isa::host_shape;
use tilesim_isa::number::Dtype;
use tilesim_isa::target::{Chip, Target};

use super::{Failure, Script, Tensor};

const MAX_ELEMENTS: u64 = 1 << 24;

/// What [`splat_store`] wrote, and how the threads shared the work.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SplatStoreResult {
    /// The filled array.
    pub gmem: Tensor,
    /// The elements in each of a thread's stores.
    pub vector_length: u64,
    /// The store instructions that each of the 128 threads runs.
    pub stores_per_thread: u64,
}

/// The array that [`splat_store`] takes: the scalar `value`.
pub fn splat_store_inputs(store: &SplatStore) -> Vec<(&'static str, Dtype, Vec<u64>)> {
    vec![("value", store.dtype, Vec::new())]
}

/// Fills an array in global memory with the scalar `value`.
///
/// ```
/// use tilesim_ops::single::{Tensor, splat_store};
/// use tilesim_ops::config::splat_store::SplatStore;
///
/// let value = Tensor::from(ndarray::arr0(2.5f32));
/// let result = splat_store(&SplatStore::new(&[4, 128], value.dtype()), "h100".parse()?, &value)?;
/// assert!(result.gmem.values().iter().all(|&element| element == 2.5));
/// assert_eq!((result.vector_length, result.stores_per_thread), (2, 2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn splat_store(
    store: &SplatStore,
    target: Target,
    value: &Tensor,
) -> Result<SplatStoreResult, Failure<SplatStoreError>> {
    let Chip::Gpu(chip) = target.chip else {
        return Err(Failure::Refused(SplatStoreError::Target(target.name)));
    };
    store.check(target).map_err(Failure::Refused)?;
    value.expect("value", store.dtype, &[]).map_err(Failure::Inputs)?;
    let elements: u64 = store.shape.iter().product();
    if elements > MAX_ELEMENTS {
        return Err(Failure::Inputs(format!("a run may store at most {MAX_ELEMENTS} elements")));
    }
    let (vector_length, bits) = (store.vector_length(), u64::from(store.dtype.bits()));
    let vector = (0..vector_length).fold(0, |all, at| all | (value.bits().sum() << (at * bits)));
    let bytes = (vector_length * bits).div_ceil(8);
    let stores_per_thread = elements.div_ceil(SplatStore::THREADS * vector_length);

    let mut script = Script::new(chip, 1, SplatStore::THREADS as u32, 0);
    let address = script.buffer("gmem", vec![0; (elements * bits).div_ceil(8) as usize]);
    let words = [vector & u64::from(u32::MAX), vector >> 32].map(|word| script.constant(word));
    let (start, thread) = (script.constant(address), script.special(Special::ThreadId(0)));
    // Every thread stores a single element to the same place.
    let base = script.offset(start, thread, if elements == 1 { 0 } else { bytes });
    let step = script.constant(SplatStore::THREADS * bytes);
    for _ in 0..stores_per_thread {
        script.emit(Op::Memory(MemoryOp::Store {
            src: words[..bytes.div_ceil(4) as usize].into(),
            address: Address::new(Space::Generic, base, None),
            transfer: Transfer::weak(bytes as u8, bytes as u8),
        }));
        script.emit(Op::Alu { op: AluOp::Int(IntOp::Add, 64), dst: base, src: [base, step, base] });
    }
    let shape = host_shape(&store.shape);
    let gmem = Tensor::from_bytes(store.dtype, &shape, &script.run()?[0])
        .expect("the buffer was made for this shape");
    Ok(SplatStoreResult { gmem, vector_length, stores_per_thread })
}
