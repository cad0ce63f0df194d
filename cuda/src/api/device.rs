//! Device management, peer access and versions.

use std::ffi::c_int;

use tilesim_runtime::context::{Answer, Code, Handle};

use super::attributes::{PROPERTIES_BYTES, attribute, properties};
use super::modules::place_managed;
use crate::boundary::{Api, GPU, api};
use crate::session::lock;
use crate::types::{List, Out, Text, given, require};

/// Programs work round the faults of older drivers, and CuTe does so by editing a tensor map's bytes.
pub const VERSION: c_int = 13050;
pub const HIGHEST_PRIORITY: c_int = -5;

const HEAP_LIMIT: u32 = 2;
/// By `cudaLimit`: stack, `printf` buffer, heap, two for launches from kernels, two for the L2 cache.
const DEFAULT_LIMITS: [Option<u64>; 7] =
    [Some(1024), Some(1 << 20), Some(8 << 20), None, Some(2048), Some(64), Some(0)];
const MAP_HOST: u32 = 8;

fn default_limit(limit: u32) -> Answer<u64> {
    given(DEFAULT_LIMITS.get(limit as usize))?.ok_or(Code::UnsupportedLimit)
}

fn set_flags(api: &Api, gpu: usize, flags: u32) -> Answer {
    require(flags & !0x9f == 0 && (flags & 7).count_ones() <= 1)?;
    api.session.set_number((Handle(gpu), "flags", 0), flags.into());
    Ok(())
}

fn set_preference(api: &Api, name: &'static str, value: u32, choices: u32) -> Answer {
    require(value < choices)
        .map(|()| api.session.set_number((Handle(api.gpu()), name, 0), value.into()))
}

api!(
    fn cudaGetDeviceCount(api: &Api, count: Out<c_int>) -> Answer {
        count.set(api.session.gpus as c_int)
    }

    fn cudaGetDevice(api: &Api, gpu: Out<c_int>) -> Answer {
        gpu.set(api.gpu() as c_int)
    }

    fn cudaSetDevice(api: &Api, gpu: c_int) -> Answer {
        api.gpu_numbered(gpu).map(|gpu| GPU.set(gpu))
    }

    fn cudaInitDevice(api: &Api, gpu: c_int, device_flags: u32, flags: u32) -> Answer {
        let gpu = api.gpu_numbered(gpu)?;
        if flags & 1 == 0 { Ok(()) } else { set_flags(api, gpu, device_flags) }
    }

    /// They are all alike.
    fn cudaChooseDevice(_: &Api, gpu: Out<c_int>, wanted: usize) -> Answer {
        require(wanted != 0).and_then(|()| gpu.set(0))
    }

    fn cudaGetDeviceProperties(api: &Api, out: Out<[u8; PROPERTIES_BYTES]>, gpu: c_int) -> Answer {
        out.set(properties(api.session.target, api.session.chip, api.gpu_numbered(gpu)?))
    }

    fn cudaDeviceGetAttribute(api: &Api, value: Out<c_int>, number: u32, gpu: c_int) -> Answer {
        value.set(given(attribute(api.session.chip, api.gpu_numbered(gpu)?, number))?)
    }

    fn cudaDeviceGetPCIBusId(api: &Api, text: List<u8>, room: c_int, gpu: c_int) -> Answer {
        let id = format!("0000:{:02X}:00.0\0", api.gpu_numbered(gpu)? + 1);
        require(!text.is_null() && room >= id.len() as c_int).map(|()| text.write(id.bytes()))
    }

    fn cudaDeviceGetByPCIBusId(api: &Api, gpu: Out<c_int>, id: Text) -> Answer {
        let bus = id.read()?.rsplit(':').nth(1).and_then(|bus| u8::from_str_radix(bus, 16).ok());
        gpu.set(api.gpu_numbered(c_int::from(given(bus)?) - 1)? as c_int)
    }

    fn cudaDeviceSynchronize(api: &Api) -> Answer {
        api.outside_capture()?;
        api.state(|state| state.synchronize_device(api.gpu()))
    }

    fn cudaDeviceReset(api: &Api) -> Answer {
        let gpu = api.gpu();
        _ = api.state(|state| state.synchronize_device(gpu));
        let mut loaded = lock(&api.session.loaded);
        let unloaded = Vec::from_iter(loaded.modules.extract_if(|key, _| key.1 == gpu));
        loaded.functions.retain(|key, _| key.2 != gpu);
        drop(loaded);
        lock(&api.session.hints).retain(|key, _| key.0 != Handle(gpu));
        api.call(|state, call| {
            state.reset(call);
            Ok(())
        })?;
        unloaded.iter().try_for_each(|((image, _), _)| place_managed(api, *image))
    }

    fn cudaSetDeviceFlags(api: &Api, flags: u32) -> Answer {
        set_flags(api, api.gpu(), flags)
    }

    fn cudaGetDeviceFlags(api: &Api, flags: Out<u32>) -> Answer {
        flags
            .set(api.session.number((Handle(api.gpu()), "flags", 0)).unwrap_or(0) as u32 | MAP_HOST)
    }

    fn cudaDeviceSetLimit(api: &Api, limit: u32, value: u64) -> Answer {
        if value > default_limit(limit)? && limit == HEAP_LIMIT {
            api.session.say_once(
                "the heap of a kernel's `malloc` stays at 8 MiB, whatever the program sets",
            );
        }
        api.session.set_number((Handle(api.gpu()), "limit", limit), value);
        Ok(())
    }

    fn cudaDeviceGetLimit(api: &Api, value: Out<u64>, limit: u32) -> Answer {
        let own =
            api.session.number((Handle(api.gpu()), "limit", limit)).filter(|_| limit != HEAP_LIMIT);
        value.set(own.unwrap_or(default_limit(limit)?))
    }

    fn cudaDeviceSetCacheConfig(api: &Api, choice: u32) -> Answer {
        set_preference(api, "cache", choice, 4)
    }

    fn cudaDeviceGetCacheConfig(api: &Api, choice: Out<u32>) -> Answer {
        choice.set(api.session.number((Handle(api.gpu()), "cache", 0)).unwrap_or(0) as u32)
    }

    fn cudaDeviceSetSharedMemConfig(_: &Api, choice: u32) -> Answer {
        require(choice < 3)
    }

    /// Banks have had four bytes since Maxwell.
    fn cudaDeviceGetSharedMemConfig(_: &Api, choice: Out<u32>) -> Answer {
        choice.set(1)
    }

    fn cudaDeviceGetStreamPriorityRange(
        _: &Api,
        least: Out<c_int>,
        greatest: Out<c_int>,
    ) -> Answer {
        least.offer(0);
        greatest.offer(HIGHEST_PRIORITY);
        Ok(())
    }

    fn cudaDeviceCanAccessPeer(api: &Api, can: Out<c_int>, gpu: c_int, peer: c_int) -> Answer {
        can.set((api.gpu_numbered(gpu)? != api.gpu_numbered(peer)?).into())
    }

    fn cudaDeviceGetP2PAttribute(
        api: &Api,
        value: Out<c_int>,
        number: u32,
        from: c_int,
        to: c_int,
    ) -> Answer {
        if api.gpu_numbered(from)? == api.gpu_numbered(to)? {
            return Err(Code::InvalidDevice);
        }
        require((1..=5).contains(&number)).and_then(|()| value.set(matches!(number, 2 | 3).into()))
    }

    fn cudaDeviceEnablePeerAccess(api: &Api, peer: c_int, flags: u32) -> Answer {
        let pair = [api.gpu(), api.gpu_numbered(peer)?];
        require(flags == 0)?;
        api.state(|state| match state.peers().contains(&pair) {
            _ if pair[0] == pair[1] => Err(Code::InvalidDevice),
            true => Err(Code::PeerAccessAlreadyEnabled),
            false => {
                state.peers().push(pair);
                Ok(())
            }
        })
    }

    fn cudaDeviceDisablePeerAccess(api: &Api, peer: c_int) -> Answer {
        let pair = [api.gpu(), api.gpu_numbered(peer)?];
        api.state(|state| {
            state
                .peers()
                .extract_if(.., |it| *it == pair)
                .next()
                .map(drop)
                .ok_or(Code::PeerAccessNotEnabled)
        })
    }

    fn cudaDriverGetVersion(_: &Api, version: Out<c_int>) -> Answer {
        version.set(VERSION)
    }

    fn cudaRuntimeGetVersion(_: &Api, version: Out<c_int>) -> Answer {
        version.set(VERSION)
    }

    /// These three act on a cache or a profiler, and there is neither.
    fn cudaCtxResetPersistingL2Cache(api: &Api) -> Answer {
        api.state(|state| state.check())
    }

    fn cudaProfilerStart(api: &Api) -> Answer {
        api.state(|state| state.check())
    }

    fn cudaProfilerStop(api: &Api) -> Answer {
        api.state(|state| state.check())
    }
);
