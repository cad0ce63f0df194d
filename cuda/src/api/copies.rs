//! Copies and fills.

use std::ffi::c_int;

use tilesim_runtime::context::{Answer, Code, Copy, Fill, Handle, Rows, Work};

use crate::boundary::{Api, api};
use crate::types::{Extent, List, Out, PitchedPointer, given, require};

/// A `cudaMemcpyKind`.
pub type Direction = u32;
const HOST_TO_DEVICE: Direction = 1;
const DEVICE_TO_HOST: Direction = 2;
const DEVICE_TO_DEVICE: Direction = 3;
const DEFAULT: Direction = 4;

#[derive(Clone, Copy)]
#[repr(C)]
struct Side {
    array: usize,
    position: Extent,
    pointer: PitchedPointer,
}

/// A `cudaMemcpy3DParms`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Copy3D {
    from: Side,
    to: Side,
    extent: Extent,
    direction: Direction,
}

/// A `cudaMemcpy3DPeerParms`.
#[repr(C)]
pub struct PeerCopy3D {
    from: Side,
    from_gpu: c_int,
    to: Side,
    to_gpu: c_int,
    extent: Extent,
}

/// An address, and the bytes from row to row and from slice to slice.
type Place = (u64, [usize; 2]);

fn copy(to: Place, from: Place, extent: [usize; 3], direction: Direction) -> Answer<Work> {
    if direction > DEFAULT {
        return Err(Code::InvalidMemcpyDirection);
    }
    let rows = |(address, pitches): Place, devices: Direction| {
        if pitches[0] < extent[0] {
            return Err(Code::InvalidPitchValue);
        }
        require(extent[2] <= 1 || pitches[1] / pitches[0].max(1) >= extent[1])?;
        Ok(match direction == devices || direction == DEVICE_TO_DEVICE {
            true => Rows::on_device(address, pitches),
            // SAFETY: the program has asked for this copy, of memory that it calls the host's.
            false => unsafe { Rows::anywhere(address, pitches) },
        })
    };
    Ok(Work::Copy(Copy::new(rows(to, HOST_TO_DEVICE)?, rows(from, DEVICE_TO_HOST)?, extent)))
}

pub fn linear(to: u64, from: u64, bytes: usize, direction: Direction) -> Answer<Work> {
    copy((to, [bytes; 2]), (from, [bytes; 2]), [bytes, 1, 1], direction)
}

impl Copy3D {
    pub fn work(&self, api: &Api) -> Answer<Work> {
        let place = |Side { array, position: Extent([x, y, z]), pointer }: Side| {
            if array != 0 {
                return api.lacks("a copy of a CUDA array");
            }
            // A single row needs no pitch.
            let pitch = if self.extent.0[1..] == [1, 1] {
                pointer.pitch.max(self.extent.0[0])
            } else {
                pointer.pitch
            };
            let slice = pitch.saturating_mul(pointer.height);
            let offset =
                x.saturating_add(y.saturating_mul(pitch)).saturating_add(z.saturating_mul(slice));
            Ok((given(pointer.address.checked_add(offset as u64))?, [pitch, slice]))
        };
        copy(place(self.to)?, place(self.from)?, self.extent.0, self.direction)
    }
}

impl PeerCopy3D {
    fn work(&self, api: &Api) -> Answer<Work> {
        api.gpu_numbered(self.from_gpu).and(api.gpu_numbered(self.to_gpu))?;
        Copy3D { from: self.from, to: self.to, extent: self.extent, direction: DEVICE_TO_DEVICE }
            .work(api)
    }
}

/// An offset beyond the variable could reach another, so it stops at the variable's end.
fn in_variable(
    api: &Api,
    symbol: usize,
    offset: u64,
    direction: Direction,
    own: Direction,
) -> Answer<u64> {
    if ![own, DEVICE_TO_DEVICE, DEFAULT].contains(&direction) {
        return Err(Code::InvalidMemcpyDirection);
    }
    let variable = api.variable(symbol)?;
    Ok(variable.start + offset.min(variable.end - variable.start))
}

pub fn to_symbol(
    api: &Api,
    symbol: usize,
    from: u64,
    bytes: usize,
    offset: u64,
    direction: Direction,
) -> Answer<Work> {
    let to = in_variable(api, symbol, offset, direction, HOST_TO_DEVICE)?;
    linear(to, from, bytes, if direction == DEFAULT { HOST_TO_DEVICE } else { direction })
}

pub fn from_symbol(
    api: &Api,
    to: u64,
    symbol: usize,
    bytes: usize,
    offset: u64,
    direction: Direction,
) -> Answer<Work> {
    let from = in_variable(api, symbol, offset, direction, DEVICE_TO_HOST)?;
    linear(to, from, bytes, if direction == DEFAULT { DEVICE_TO_HOST } else { direction })
}

pub fn fill(to: PitchedPointer, extent: [usize; 3], element: &[u8]) -> Answer<Work> {
    require(
        (extent[1..] == [1, 1] || to.pitch >= extent[0])
            && (extent[2] <= 1 || to.height >= extent[1]),
    )?;
    let to = Rows::on_device(to.address, [to.pitch, to.pitch.saturating_mul(to.height)]);
    Ok(Work::Fill(Fill { to, extent, element: element.into() }))
}

fn fill_rows(
    address: u64,
    pitch: usize,
    value: c_int,
    [width, height]: [usize; 2],
) -> Answer<Work> {
    fill(PitchedPointer { address, pitch, width, height }, [width, height, 1], &[value as u8])
}

/// Without a stream, it is the blocking form.
pub fn run(api: &Api, work: Work, stream: Option<Handle>) -> Answer {
    let handle = api.stream(stream.unwrap_or(Handle::NULL))?;
    api.call(|state, call| state.transfer(handle, call, work, stream.is_none()))
}

api!(
    #[also = "_ptds"]
    fn cudaMemcpy(api: &Api, to: u64, from: u64, bytes: usize, direction: Direction) -> Answer {
        run(api, linear(to, from, bytes, direction)?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemcpyAsync(
        api: &Api,
        to: u64,
        from: u64,
        bytes: usize,
        direction: Direction,
        stream: Handle,
    ) -> Answer {
        run(api, linear(to, from, bytes, direction)?, Some(stream))
    }

    #[also = "_ptds"]
    fn cudaMemcpy2D(
        api: &Api,
        to: u64,
        to_pitch: usize,
        from: u64,
        from_pitch: usize,
        width: usize,
        height: usize,
        direction: Direction,
    ) -> Answer {
        run(
            api,
            copy((to, [to_pitch, 0]), (from, [from_pitch, 0]), [width, height, 1], direction)?,
            None,
        )
    }

    #[also = "_ptsz"]
    fn cudaMemcpy2DAsync(
        api: &Api,
        to: u64,
        to_pitch: usize,
        from: u64,
        from_pitch: usize,
        width: usize,
        height: usize,
        direction: Direction,
        stream: Handle,
    ) -> Answer {
        run(
            api,
            copy((to, [to_pitch, 0]), (from, [from_pitch, 0]), [width, height, 1], direction)?,
            Some(stream),
        )
    }

    #[also = "_ptds"]
    fn cudaMemcpy3D(api: &Api, copy: Option<&Copy3D>) -> Answer {
        run(api, given(copy)?.work(api)?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemcpy3DAsync(api: &Api, copy: Option<&Copy3D>, stream: Handle) -> Answer {
        run(api, given(copy)?.work(api)?, Some(stream))
    }

    #[also = "_ptds"]
    fn cudaMemcpy3DPeer(api: &Api, copy: Option<&PeerCopy3D>) -> Answer {
        run(api, given(copy)?.work(api)?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemcpy3DPeerAsync(api: &Api, copy: Option<&PeerCopy3D>, stream: Handle) -> Answer {
        run(api, given(copy)?.work(api)?, Some(stream))
    }

    /// It comes after all work of both GPUs, and before all that follows.
    fn cudaMemcpyPeer(
        api: &Api,
        to: u64,
        to_gpu: c_int,
        from: u64,
        from_gpu: c_int,
        bytes: usize,
    ) -> Answer {
        let gpus = [api.gpu(), api.gpu_numbered(to_gpu)?, api.gpu_numbered(from_gpu)?];
        let wait = || {
            api.state(|state| gpus.into_iter().try_for_each(|gpu| state.synchronize_device(gpu)))
        };
        wait()?;
        run(api, linear(to, from, bytes, DEVICE_TO_DEVICE)?, None).and_then(|()| wait())
    }

    fn cudaMemcpyPeerAsync(
        api: &Api,
        to: u64,
        to_gpu: c_int,
        from: u64,
        from_gpu: c_int,
        bytes: usize,
        stream: Handle,
    ) -> Answer {
        api.gpu_numbered(to_gpu).and(api.gpu_numbered(from_gpu))?;
        run(api, linear(to, from, bytes, DEVICE_TO_DEVICE)?, Some(stream))
    }

    /// Its attributes only say when the sources may be read, and they are read at once.
    #[also = "_ptsz"]
    fn cudaMemcpyBatchAsync(
        api: &Api,
        to: List<u64>,
        from: List<u64>,
        sizes: List<usize>,
        count: usize,
        _: usize,
        _: usize,
        _: usize,
        stream: Handle,
    ) -> Answer {
        require(api.stream(stream)? > Handle::LEGACY_STREAM)?;
        let mut copies = to.read(count)?.into_iter().zip(from.read(count)?).zip(sizes.read(count)?);
        copies.try_for_each(|((to, from), bytes)| {
            run(api, linear(to, from, bytes, DEFAULT)?, Some(stream))
        })
    }

    #[also = "_ptds"]
    fn cudaMemcpyToSymbol(
        api: &Api,
        symbol: usize,
        from: u64,
        bytes: usize,
        offset: u64,
        direction: Direction,
    ) -> Answer {
        run(api, to_symbol(api, symbol, from, bytes, offset, direction)?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemcpyToSymbolAsync(
        api: &Api,
        symbol: usize,
        from: u64,
        bytes: usize,
        offset: u64,
        direction: Direction,
        stream: Handle,
    ) -> Answer {
        run(api, to_symbol(api, symbol, from, bytes, offset, direction)?, Some(stream))
    }

    #[also = "_ptds"]
    fn cudaMemcpyFromSymbol(
        api: &Api,
        to: u64,
        symbol: usize,
        bytes: usize,
        offset: u64,
        direction: Direction,
    ) -> Answer {
        run(api, from_symbol(api, to, symbol, bytes, offset, direction)?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemcpyFromSymbolAsync(
        api: &Api,
        to: u64,
        symbol: usize,
        bytes: usize,
        offset: u64,
        direction: Direction,
        stream: Handle,
    ) -> Answer {
        run(api, from_symbol(api, to, symbol, bytes, offset, direction)?, Some(stream))
    }

    fn cudaGetSymbolAddress(api: &Api, address: Out<u64>, symbol: usize) -> Answer {
        address.set(api.variable(symbol)?.start)
    }

    fn cudaGetSymbolSize(api: &Api, bytes: Out<u64>, symbol: usize) -> Answer {
        api.variable(symbol).and_then(|variable| bytes.set(variable.end - variable.start))
    }

    #[also = "_ptds"]
    fn cudaMemset(api: &Api, to: u64, value: c_int, bytes: usize) -> Answer {
        run(api, fill_rows(to, bytes, value, [bytes, 1])?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemsetAsync(api: &Api, to: u64, value: c_int, bytes: usize, stream: Handle) -> Answer {
        run(api, fill_rows(to, bytes, value, [bytes, 1])?, Some(stream))
    }

    #[also = "_ptds"]
    fn cudaMemset2D(
        api: &Api,
        to: u64,
        pitch: usize,
        value: c_int,
        width: usize,
        height: usize,
    ) -> Answer {
        run(api, fill_rows(to, pitch, value, [width, height])?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemset2DAsync(
        api: &Api,
        to: u64,
        pitch: usize,
        value: c_int,
        width: usize,
        height: usize,
        stream: Handle,
    ) -> Answer {
        run(api, fill_rows(to, pitch, value, [width, height])?, Some(stream))
    }

    #[also = "_ptds"]
    fn cudaMemset3D(api: &Api, to: PitchedPointer, value: c_int, extent: Extent) -> Answer {
        run(api, fill(to, extent.0, &[value as u8])?, None)
    }

    #[also = "_ptsz"]
    fn cudaMemset3DAsync(
        api: &Api,
        to: PitchedPointer,
        value: c_int,
        extent: Extent,
        stream: Handle,
    ) -> Answer {
        run(api, fill(to, extent.0, &[value as u8])?, Some(stream))
    }
);
