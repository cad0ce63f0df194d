//! Allocations of every kind.

use std::ffi::c_int;

use tilesim_runtime::Allocation;
use tilesim_runtime::context::{Answer, Call, Code, Handle, MemoryKind, Work};

use crate::boundary::{Api, api};
use crate::types::{Extent, List, Location, Out, PitchedPointer, given, require};

const PITCH_ALIGNMENT: usize = 512;
const READ_ONLY: u32 = 8;
const DEVICE: u32 = 1;

#[derive(Default)]
#[repr(C)]
pub struct PointerAttributes {
    kind: u32,
    gpu: c_int,
    device_pointer: u64,
    host_pointer: u64,
    reserved: [u64; 8],
}

/// The start of a `cudaMemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolProperties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
}

impl PoolProperties {
    pub fn gpu(&self, api: &Api) -> Answer<usize> {
        match (self.kind, self.handle_kinds, self.location.kind) {
            (1, 0, DEVICE) => api.gpu_numbered(self.location.id),
            _ => api.lacks("a memory pool that is shared, managed or on the host"),
        }
    }
}

fn allocate(api: &Api, kind: MemoryKind, bytes: usize) -> Answer<u64> {
    api.outside_capture()?;
    api.call(|state, call| state.allocate(kind, bytes, call))
}

fn allocate_pitched(api: &Api, [width, height, depth]: [usize; 3]) -> Answer<PitchedPointer> {
    let pitch = given(width.checked_next_multiple_of(PITCH_ALIGNMENT))?;
    let address =
        allocate(api, MemoryKind::Device, pitch.saturating_mul(height).saturating_mul(depth))?;
    Ok(PitchedPointer { address, pitch, width, height })
}

/// CUDA waits for the GPUs first, so their work cannot race with it.
fn free(api: &Api, address: u64, suits: fn(MemoryKind) -> bool) -> Answer {
    if address == 0 {
        return api.state(|state| state.check());
    }
    api.outside_capture()?;
    api.state(|state| {
        let owner =
            state.block_at(address).filter(|it| it.kind == MemoryKind::Device).map(|it| it.gpu);
        let mut gpus = (0..api.session.gpus).filter(|&gpu| owner.is_none_or(|it| it == gpu));
        gpus.try_for_each(|gpu| state.synchronize_device(gpu))
    })?;
    api.call(|state, call| {
        state.check_free(address, call, suits).map(|()| state.release(address, call))
    })
}

fn allocate_in_order(api: &Api, bytes: usize, stream: Handle) -> Answer<u64> {
    let stream = api.stream(stream)?;
    api.call(|state, call| {
        if bytes == 0 {
            return Ok(0);
        }
        let call = &Call { gpu: state.stream(stream, call.gpu)?.gpu, ..call.clone() };
        let address = state.reserve(bytes, call)?;
        state.submit(stream, call, Work::Allocate { address, bytes }).map(|()| address)
    })
}

fn kind_at(api: &Api, address: u64) -> Answer<Option<(MemoryKind, usize)>> {
    api.call(|state, _| Ok(state.block_at(address).map(|block| (block.kind, block.gpu))))
}

/// Where its pages are changes nothing that a kernel sees.
fn check_managed(api: &Api, address: u64, bytes: u64) -> Answer {
    api.state(|state| {
        let block = given(state.block_at(address))?;
        let is_managed = matches!(block.kind, MemoryKind::Managed | MemoryKind::Variable);
        require(is_managed && bytes <= block.addresses().end - address)
    })
}

fn check_location(api: &Api, location: Location) -> Answer {
    match location.kind {
        DEVICE => api.gpu_numbered(location.id).map(drop),
        kind => require((2..=4).contains(&kind)),
    }
}

/// A pool holds nothing back, so it is only its settings.
fn default_pool(gpu: usize) -> Handle {
    Handle(0x801 + gpu)
}

fn check_pool(api: &Api, pool: Handle) -> Answer {
    require(
        (0..api.session.gpus).any(|gpu| default_pool(gpu) == pool)
            || api.session.number((pool, "pool", 0)) == Some(1),
    )
}

/// How many bytes a `cudaMemPoolAttr` has, and its default.
fn pool_setting(api: &Api, pool: Handle, number: u32) -> Answer<(usize, u64)> {
    check_pool(api, pool)?;
    match number {
        1..=3 => Ok((4, 1)),
        4 => Ok((8, 0)),
        _ => api.lacks(format!("attribute {number} of a memory pool")),
    }
}

api!(
    fn cudaMalloc(api: &Api, pointer: Out<u64>, bytes: usize) -> Answer {
        pointer.set_with(|| allocate(api, MemoryKind::Device, bytes))
    }

    fn cudaMallocManaged(api: &Api, pointer: Out<u64>, bytes: usize, flags: u32) -> Answer {
        require(matches!(flags, 1 | 2))?;
        pointer.set_with(|| allocate(api, MemoryKind::Managed, bytes))
    }

    fn cudaMallocHost(api: &Api, pointer: Out<u64>, bytes: usize) -> Answer {
        pointer.set_with(|| allocate(api, MemoryKind::Pinned(0), bytes))
    }

    fn cudaHostAlloc(api: &Api, pointer: Out<u64>, bytes: usize, flags: u32) -> Answer {
        require(flags < 8)?;
        pointer.set_with(|| allocate(api, MemoryKind::Pinned(flags), bytes))
    }

    fn cudaMallocPitch(
        api: &Api,
        pointer: Out<u64>,
        pitch: Out<usize>,
        width: usize,
        height: usize,
    ) -> Answer {
        pointer.set_with(|| {
            let rows = allocate_pitched(api, [width, height, 1])?;
            pitch.set(rows.pitch).map(|()| rows.address)
        })
    }

    fn cudaMalloc3D(api: &Api, pointer: Out<PitchedPointer>, extent: Extent) -> Answer {
        pointer.set_with(|| allocate_pitched(api, extent.0))
    }

    fn cudaFree(api: &Api, address: u64) -> Answer {
        if address != 0 {
            api.outside_capture()?;
        }
        api.call(|state, call| Ok(state.free_pooled(address, call)))?.unwrap_or_else(|| {
            free(api, address, |kind| matches!(kind, MemoryKind::Device | MemoryKind::Managed))
        })
    }

    fn cudaFreeHost(api: &Api, address: u64) -> Answer {
        free(api, address, |kind| matches!(kind, MemoryKind::Pinned(_)))
    }

    fn cudaHostRegister(api: &Api, address: usize, bytes: usize, flags: u32) -> Answer {
        require(address != 0 && bytes != 0 && (address | bytes) >> 56 == 0 && flags < 16)?;
        // SAFETY: the program keeps the memory until it unregisters it, and orders its own use with the GPU's.
        let memory = unsafe { Allocation::borrow(address, bytes, flags & READ_ONLY == 0) };
        api.call(|state, call| state.register(memory, flags, call))
    }

    fn cudaHostUnregister(api: &Api, address: u64) -> Answer {
        match kind_at(api, address)? {
            Some((MemoryKind::Registered(_), _)) => free(api, address, |_| true),
            _ => Err(Code::HostMemoryNotRegistered),
        }
    }

    fn cudaHostGetDevicePointer(api: &Api, pointer: Out<u64>, address: u64, flags: u32) -> Answer {
        let is_mapped = matches!(
            kind_at(api, address)?,
            Some((MemoryKind::Pinned(_) | MemoryKind::Registered(_), _))
        );
        require(is_mapped && flags == 0).and_then(|()| pointer.set(address))
    }

    fn cudaHostGetFlags(api: &Api, out: Out<u32>, address: u64) -> Answer {
        const MAPPED: u32 = 2;
        match kind_at(api, address)? {
            Some((MemoryKind::Pinned(flags) | MemoryKind::Registered(flags), _)) => {
                out.set(flags | MAPPED)
            }
            _ => Err(Code::InvalidValue),
        }
    }

    fn cudaPointerGetAttributes(api: &Api, out: Out<PointerAttributes>, address: u64) -> Answer {
        let (kind, gpu) = match kind_at(api, address)? {
            None => (0, -2),
            Some((MemoryKind::Pinned(_) | MemoryKind::Registered(_), gpu)) => (1, gpu as c_int),
            Some((MemoryKind::Managed, gpu)) => (3, gpu as c_int),
            Some((_, gpu)) => (2, gpu as c_int),
        };
        let (device_pointer, host_pointer) =
            (address * u64::from(kind != 0), address * u64::from(kind != 2));
        out.set(PointerAttributes { kind, gpu, device_pointer, host_pointer, reserved: [0; 8] })
    }

    fn cudaMemGetInfo(api: &Api, free: Out<u64>, total: Out<u64>) -> Answer {
        let (used, all) = (
            api.state(|state| state.check().map(|()| state.used_bytes(api.gpu())))?,
            api.session.chip.memory_bytes,
        );
        free.offer(all.saturating_sub(used));
        total.offer(all);
        Ok(())
    }

    fn cudaMemAdvise(
        api: &Api,
        address: u64,
        bytes: u64,
        advice: u32,
        location: Location,
    ) -> Answer {
        require((1..=6).contains(&advice))?;
        if matches!(advice, 3 | 5 | 6) {
            check_location(api, location)?;
        }
        check_managed(api, address, bytes)
    }

    #[also = "_ptsz"]
    fn cudaMemPrefetchAsync(
        api: &Api,
        address: u64,
        bytes: u64,
        location: Location,
        flags: u32,
        stream: Handle,
    ) -> Answer {
        require(flags == 0)
            .and(check_location(api, location))
            .and(check_managed(api, address, bytes))?;
        let stream = api.stream(stream)?;
        api.call(|state, call| state.submit(stream, call, Work::Nothing))
    }

    #[also = "_ptsz"]
    fn cudaStreamAttachMemAsync(
        api: &Api,
        stream: Handle,
        address: u64,
        bytes: u64,
        flags: u32,
    ) -> Answer {
        require(matches!(flags, 1 | 2 | 4)).and(check_managed(api, address, bytes))?;
        let stream = api.stream(stream)?;
        api.call(|state, call| state.submit(stream, call, Work::Nothing))
    }

    #[also = "_ptsz"]
    fn cudaMallocAsync(api: &Api, pointer: Out<u64>, bytes: usize, stream: Handle) -> Answer {
        pointer.set_with(|| allocate_in_order(api, bytes, stream))
    }

    #[also = "_ptsz"]
    fn cudaMallocFromPoolAsync(
        api: &Api,
        pointer: Out<u64>,
        bytes: usize,
        pool: Handle,
        stream: Handle,
    ) -> Answer {
        check_pool(api, pool)?;
        pointer.set_with(|| allocate_in_order(api, bytes, stream))
    }

    #[also = "_ptsz"]
    fn cudaFreeAsync(api: &Api, address: u64, stream: Handle) -> Answer {
        let stream = api.stream(stream)?;
        api.call(|state, call| {
            if address == 0 { Ok(()) } else { state.submit(stream, call, Work::Free(address)) }
        })
    }

    fn cudaDeviceGetDefaultMemPool(api: &Api, pool: Out<Handle>, gpu: c_int) -> Answer {
        pool.set(default_pool(api.gpu_numbered(gpu)?))
    }

    fn cudaDeviceGetMemPool(api: &Api, pool: Out<Handle>, gpu: c_int) -> Answer {
        let gpu = api.gpu_numbered(gpu)?;
        let chosen =
            api.session.number((Handle(gpu), "current pool", 0)).map(|it| Handle(it as usize));
        pool.set(chosen.filter(|&it| check_pool(api, it).is_ok()).unwrap_or(default_pool(gpu)))
    }

    fn cudaDeviceSetMemPool(api: &Api, gpu: c_int, pool: Handle) -> Answer {
        let key = (Handle(api.gpu_numbered(gpu)?), "current pool", 0);
        check_pool(api, pool).map(|()| api.session.set_number(key, pool.0 as u64))
    }

    fn cudaMemPoolCreate(
        api: &Api,
        pool: Out<Handle>,
        properties: Option<&PoolProperties>,
    ) -> Answer {
        given(properties)?.gpu(api)?;
        let handle = api.state(|state| Ok(state.new_handle()))?;
        api.session.set_number((handle, "pool", 0), 1);
        pool.set(handle)
    }

    fn cudaMemPoolDestroy(api: &Api, pool: Handle) -> Answer {
        require(api.session.number((pool, "pool", 0)) == Some(1))
            .map(|()| api.session.set_number((pool, "pool", 0), 0))
    }

    fn cudaMemPoolTrimTo(api: &Api, pool: Handle, _: usize) -> Answer {
        check_pool(api, pool)
    }

    fn cudaMemPoolSetAttribute(api: &Api, pool: Handle, number: u32, value: List<u8>) -> Answer {
        let bytes = value.read(pool_setting(api, pool, number)?.0)?;
        let value = bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
        api.session.set_number((pool, "pool", number), value);
        Ok(())
    }

    fn cudaMemPoolGetAttribute(api: &Api, pool: Handle, number: u32, out: List<u8>) -> Answer {
        let (bytes, default) = pool_setting(api, pool, number)?;
        let value = api.session.number((pool, "pool", number)).unwrap_or(default);
        require(!out.is_null()).map(|()| out.write(value.to_le_bytes().into_iter().take(bytes)))
    }

    fn cudaDeviceGraphMemTrim(api: &Api, gpu: c_int) -> Answer {
        api.gpu_numbered(gpu).map(drop)
    }
);
