//! The few functions of the driver that programs of the runtime need: the encoders of tensor maps, the
//! fills of CUTLASS's workspaces, and the waits of libcu++.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use tilesim_isa::gpu::tma::{Field, Im2col, MAX_RANK, TensorMap, TensorMapError, TmaType};
use tilesim_runtime::context::{Answer, Code, Handle};

use super::copies::{fill, run};
use super::device::VERSION;
use crate::boundary::{Api, api};
use crate::types::{List, Out, PitchedPointer, Text, given, require};

type Encoded = [u8; TensorMap::BYTES];

pub const NAMES: [&str; 14] = [
    "cuTensorMapEncodeTiled",
    "cuTensorMapEncodeIm2col",
    "cuTensorMapEncodeIm2colWide",
    "cuTensorMapReplaceAddress",
    "cuMemsetD8Async",
    "cuMemsetD16Async",
    "cuMemsetD32Async",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuInit",
    "cuDriverGetVersion",
    "cuStreamSynchronize",
    "cuStreamQuery",
    "cuGetProcAddress_v2",
];

/// In the order of [`NAMES`].
fn functions() -> [*const (); NAMES.len()] {
    [
        cuTensorMapEncodeTiled::function as _,
        cuTensorMapEncodeIm2col::function as _,
        cuTensorMapEncodeIm2colWide::function as _,
        cuTensorMapReplaceAddress::function as _,
        cuMemsetD8Async::function as _,
        cuMemsetD16Async::function as _,
        cuMemsetD32Async::function as _,
        cuGetErrorName::function as _,
        cuGetErrorString::function as _,
        cuInit::function as _,
        cuDriverGetVersion::function as _,
        cuStreamSynchronize::function as _,
        cuStreamQuery::function as _,
        cuGetProcAddress_v2::function as _,
    ]
}

/// What those can return, in the words of NVIDIA's driver. Their codes are also the runtime's.
const RESULTS: [(c_int, [&CStr; 2]); 7] = [
    (0, [c"CUDA_SUCCESS", c"no error"]),
    (1, [c"CUDA_ERROR_INVALID_VALUE", c"invalid argument"]),
    (3, [c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error"]),
    (100, [c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected"]),
    (600, [c"CUDA_ERROR_NOT_READY", c"device not ready"]),
    (801, [c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported"]),
    (999, [c"CUDA_ERROR_UNKNOWN", c"unknown error"]),
];

fn describe(result: c_int, which: usize, text: Out<*const c_char>) -> Answer {
    let found = RESULTS.iter().find(|row| row.0 == result);
    text.set(found.map_or(std::ptr::null(), |row| row.1[which].as_ptr()))
        .and(given(found).map(drop))
}

/// What all encoders take: the type, the rank, the address, and the lists of sizes, strides and steps.
struct Tensor(u32, u32, u64, List<u64>, List<u64>, List<u32>);

/// `finish` gives the map its box. `modes` are the interleave, the swizzle, the L2 promotion and the fill.
fn encode(
    api: &Api,
    out: Out<Encoded>,
    Tensor(dtype, rank, address, sizes, strides, steps): Tensor,
    modes: [u32; 4],
    finish: impl FnOnce(&mut TensorMap) -> Answer,
) -> Answer {
    let (rank, enumerations) = (rank as usize, [dtype, modes[0], modes[1], modes[2], modes[3]]);
    if !(1..=MAX_RANK).contains(&rank) {
        return refuse(api, TensorMapError::Rank(rank));
    }
    let mut map = TensorMap::new(TmaType::U8, rank, address)
        .with_enumerations(enumerations)
        .or_else(|it| refuse(api, it))?;
    map.sizes[..rank].copy_from_slice(&sizes.read(rank)?);
    map.strides[1..rank].copy_from_slice(&strides.read(rank - 1)?);
    widen(&mut map.element_strides, steps.read(rank)?);
    finish(&mut map)?;
    write(api, out, map)
}

fn write(api: &Api, out: Out<Encoded>, map: TensorMap) -> Answer {
    out.set(map.encode(api.session.chip.features).or_else(|cause| refuse(api, cause))?)
}

fn widen(wide: &mut [u64], narrow: Vec<u32>) {
    wide.iter_mut().zip(narrow).for_each(|(wide, narrow)| *wide = narrow.into());
}

/// The driver says only "invalid argument".
fn refuse<T>(api: &Api, cause: TensorMapError) -> Answer<T> {
    api.call(|state, call| Err(state.refuse(call, cause.to_string())))
}

/// One that is too large stays so.
fn corner(values: &[c_int]) -> [i16; MAX_RANK - 2] {
    std::array::from_fn(|at| {
        values.get(at).map_or(0, |&it| it.clamp(i16::MIN.into(), i16::MAX.into()) as i16)
    })
}

fn fill_elements(api: &Api, address: u64, element: &[u8], count: usize, stream: Handle) -> Answer {
    let to = PitchedPointer { address, ..Default::default() };
    require(address.is_multiple_of(element.len() as u64))?;
    run(api, fill(to, [count.saturating_mul(element.len()), 1, 1], element)?, Some(stream))
}

fn entry_point(api: &Api, symbol: Text, function: Out<*const ()>, status: Out<u32>) -> Answer {
    const NOT_FOUND: u32 = 1;
    let symbol = symbol.read()?;
    let found = NAMES.iter().position(|&name| name == symbol).map(|at| functions()[at]);
    status.offer(if found.is_some() { 0 } else { NOT_FOUND });
    function.set(found.unwrap_or(std::ptr::null()))?;
    // A static runtime starts here, where `exec` could not look at it. It asks for hundreds.
    static IS_TOLD: AtomicBool = AtomicBool::new(false);
    match (found, api.function) {
        (Some(_), _) => Ok(()),
        (None, "cuGetProcAddress_v2") if IS_TOLD.swap(true, Ordering::Relaxed) => Err(Code::NotSupported),
        (None, "cuGetProcAddress_v2") => api.lacks(format!(
            "`{symbol}` of the driver library, or a static CUDA runtime, which `tilesim nvcc` avoids"
        )),
        (None, _) => api.lacks(format!("`{symbol}` of the driver library")),
    }
}

api!(
    #[also = "_ptsz"]
    fn cudaGetDriverEntryPoint(
        api: &Api,
        symbol: Text,
        function: Out<*const ()>,
        _: u64,
        status: Out<u32>,
    ) -> Answer {
        entry_point(api, symbol, function, status)
    }

    #[also = "_ptsz"]
    fn cudaGetDriverEntryPointByVersion(
        api: &Api,
        symbol: Text,
        function: Out<*const ()>,
        _: u32,
        _: u64,
        status: Out<u32>,
    ) -> Answer {
        entry_point(api, symbol, function, status)
    }

    fn cuTensorMapEncodeTiled(
        api: &Api,
        out: Out<Encoded>,
        dtype: u32,
        rank: u32,
        address: u64,
        sizes: List<u64>,
        strides: List<u64>,
        box_sizes: List<u32>,
        steps: List<u32>,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) -> Answer {
        let tensor = Tensor(dtype, rank, address, sizes, strides, steps);
        encode(api, out, tensor, [interleave, swizzle, promotion, fill], |map| {
            box_sizes.read(map.rank).map(|sizes| widen(&mut map.box_sizes, sizes))
        })
    }

    fn cuTensorMapEncodeIm2col(
        api: &Api,
        out: Out<Encoded>,
        dtype: u32,
        rank: u32,
        address: u64,
        sizes: List<u64>,
        strides: List<u64>,
        lower: List<c_int>,
        upper: List<c_int>,
        channels: u32,
        pixels: u32,
        steps: List<u32>,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) -> Answer {
        let tensor = Tensor(dtype, rank, address, sizes, strides, steps);
        encode(api, out, tensor, [interleave, swizzle, promotion, fill], |map| {
            let spatial = map.rank.saturating_sub(2);
            let (lower, upper) = (corner(&lower.read(spatial)?), corner(&upper.read(spatial)?));
            (map.box_sizes[0], map.im2col) = (
                channels.into(),
                Some(Im2col { pixels: pixels.into(), lower, upper, is_wide: false }),
            );
            Ok(())
        })
    }

    fn cuTensorMapEncodeIm2colWide(
        api: &Api,
        out: Out<Encoded>,
        dtype: u32,
        rank: u32,
        address: u64,
        sizes: List<u64>,
        strides: List<u64>,
        lower: c_int,
        upper: c_int,
        channels: u32,
        pixels: u32,
        steps: List<u32>,
        interleave: u32,
        mode: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) -> Answer {
        let tensor = Tensor(dtype, rank, address, sizes, strides, steps);
        encode(api, out, tensor, [interleave, swizzle, promotion, fill], |map| {
            let (lower, upper, pixels) =
                (corner(&[lower]), corner(&[upper]), if mode == 1 { 128 } else { pixels.into() });
            (map.box_sizes[0], map.im2col) =
                (channels.into(), Some(Im2col { pixels, lower, upper, is_wide: true }));
            require(mode < 2)
        })
    }

    fn cuTensorMapReplaceAddress(api: &Api, encoded: Option<&mut Encoded>, address: u64) -> Answer {
        let encoded = given(encoded)?;
        let map = TensorMap::decode(encoded)
            .and_then(|map| TensorMap { address, ..map }.check(api.session.chip.features));
        map.or_else(|cause| refuse(api, cause))?;
        encoded[Field::Address.place().0..][..8].copy_from_slice(&address.to_le_bytes());
        Ok(())
    }

    fn cuMemsetD8Async(api: &Api, to: u64, value: u8, count: usize, stream: Handle) -> Answer {
        fill_elements(api, to, &value.to_ne_bytes(), count, stream)
    }

    fn cuMemsetD16Async(api: &Api, to: u64, value: u16, count: usize, stream: Handle) -> Answer {
        fill_elements(api, to, &value.to_ne_bytes(), count, stream)
    }

    fn cuMemsetD32Async(api: &Api, to: u64, value: u32, count: usize, stream: Handle) -> Answer {
        fill_elements(api, to, &value.to_ne_bytes(), count, stream)
    }

    fn cuGetErrorName(_: &Api, result: c_int, text: Out<*const c_char>) -> Answer {
        describe(result, 0, text)
    }

    fn cuGetErrorString(_: &Api, result: c_int, text: Out<*const c_char>) -> Answer {
        describe(result, 1, text)
    }

    fn cuInit(_: &Api, flags: u32) -> Answer {
        require(flags == 0)
    }

    fn cuDriverGetVersion(_: &Api, version: Out<c_int>) -> Answer {
        version.set(VERSION)
    }

    fn cuStreamSynchronize(api: &Api, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| state.synchronize_stream(stream, api.gpu(), false))
    }

    fn cuStreamQuery(api: &Api, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.state(|state| state.synchronize_stream(stream, api.gpu(), true))
    }

    fn cuGetProcAddress_v2(
        api: &Api,
        symbol: Text,
        function: Out<*const ()>,
        _: c_int,
        _: u64,
        status: Out<u32>,
    ) -> Answer {
        entry_point(api, symbol, function, status)
    }
);
