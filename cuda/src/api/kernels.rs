//! The attributes and the occupancy of kernels.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int};
use std::sync::{LazyLock, Mutex};

use tilesim_runtime::context::{Answer, Code};

use crate::boundary::{Api, GPU, api};
use crate::registry::REGISTRY;
use crate::session::lock;
use crate::types::{Out, given, require};

/// The symbols that programs have asked for, which they may keep.
static NAMES: LazyLock<Mutex<HashMap<String, CString>>> = LazyLock::new(Mutex::default);

/// A `cudaFuncAttributes`.
#[derive(Default)]
#[repr(C)]
pub struct FunctionAttributes {
    shared_bytes: usize,
    constant_bytes: usize,
    local_bytes: usize,
    max_threads: u32,
    registers: u32,
    ptx_version: u32,
    binary_version: u32,
    caches_in_l1: u32,
    max_dynamic_shared_bytes: u32,
    carveout: c_int,
    needs_cluster: u32,
    cluster: [u32; 3],
    cluster_policy: c_int,
    allows_large_clusters: u32,
    reserved: [u32; 16],
}

fn set_attribute(api: &Api, kernel: usize, number: u32, value: c_int) -> Answer {
    if number == 16 && value != 0 {
        return api.lacks("`cudaFuncAttributeSharedMemoryMode`");
    }
    let function = api.kernel(kernel)?;
    let signature = &function.signature;
    let room = api.session.chip.smem_bytes_per_block.saturating_sub(signature.static_shared_bytes);
    function.change_attributes(|attributes| {
        match (number, u32::try_from(value)) {
            (8, Ok(bytes)) if bytes <= room => attributes.max_dynamic_shared_bytes = bytes,
            (9, _) if (-1..=100).contains(&value) => attributes.carveout = value,
            (11..=13, _) if signature.cluster.is_some() => return Err(Code::NotPermitted),
            (11..=13, Ok(blocks)) => attributes.cluster[number as usize - 11] = blocks,
            (14, _) => attributes.allows_large_clusters = value != 0,
            (15, Ok(0..=2)) => attributes.cluster_policy = value,
            (16, _) => {}
            _ => return Err(Code::InvalidValue),
        }
        Ok(())
    })
}

fn resident_blocks(api: &Api, kernel: usize, threads: c_int, shared_bytes: usize) -> Answer<c_int> {
    let function = require(threads > 0).and(api.kernel(kernel))?;
    Ok(function.resident_blocks(threads as u32, shared_bytes) as c_int)
}

/// A kernel's handle is its address in the host's code.
fn handle_of(kernel: usize) -> Answer<usize> {
    lock(&REGISTRY)
        .kernels
        .contains_key(&kernel)
        .then_some(kernel)
        .ok_or(Code::InvalidDeviceFunction)
}

/// `nvcc`'s code asks once for each kernel, and keeps the answer even if no session was open then.
#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(handle: Out<usize>, kernel: usize) -> c_int {
    handle.set(kernel).map_or_else(|code| code as c_int, |()| 0)
}

api!(
    fn cudaGetKernel(_: &Api, handle: Out<usize>, kernel: usize) -> Answer {
        handle.set(handle_of(kernel)?)
    }

    fn cudaFuncGetAttributes(api: &Api, out: Out<FunctionAttributes>, kernel: usize) -> Answer {
        let function = api.kernel(kernel)?;
        let (signature, attributes) = (&function.signature, function.attributes());
        let resources = function.resources().unwrap_or_default();
        out.set(FunctionAttributes {
            shared_bytes: signature.static_shared_bytes as usize,
            constant_bytes: signature.constant_bytes,
            local_bytes: resources.local_bytes as usize,
            max_threads: function.max_threads(),
            registers: resources.registers,
            ptx_version: signature.architecture,
            binary_version: api.session.chip.architecture().number,
            max_dynamic_shared_bytes: attributes.max_dynamic_shared_bytes,
            carveout: attributes.carveout,
            needs_cluster: signature.needs_cluster.into(),
            cluster: attributes.cluster,
            cluster_policy: attributes.cluster_policy,
            allows_large_clusters: attributes.allows_large_clusters.into(),
            ..Default::default()
        })
    }

    fn cudaFuncSetAttribute(api: &Api, kernel: usize, number: u32, value: c_int) -> Answer {
        set_attribute(api, kernel, number, value)
    }

    fn cudaKernelSetAttributeForDevice(
        api: &Api,
        kernel: usize,
        number: u32,
        value: c_int,
        gpu: c_int,
    ) -> Answer {
        let current = GPU.replace(api.gpu_numbered(gpu)?);
        let answer = set_attribute(api, kernel, number, value);
        GPU.set(current);
        answer
    }

    fn cudaFuncSetCacheConfig(_: &Api, kernel: usize, choice: u32) -> Answer {
        handle_of(kernel).and(require(choice < 4))
    }

    fn cudaFuncSetSharedMemConfig(_: &Api, kernel: usize, choice: u32) -> Answer {
        handle_of(kernel).and(require(choice < 3))
    }

    fn cudaFuncGetName(api: &Api, name: Out<*const c_char>, kernel: usize) -> Answer {
        let symbol = api.kernel(kernel)?.symbol.clone();
        let text = given(CString::new(&*symbol).ok())?;
        name.set(lock(&NAMES).entry(symbol).or_insert(text).as_ptr())
    }

    fn cudaFuncGetParamCount(api: &Api, kernel: usize, count: Out<usize>) -> Answer {
        count.set(api.kernel(kernel)?.signature.parameters.len())
    }

    fn cudaFuncGetParamInfo(
        api: &Api,
        kernel: usize,
        number: usize,
        offset: Out<usize>,
        bytes: Out<usize>,
    ) -> Answer {
        let place = given(api.kernel(kernel)?.signature.parameters.get(number).cloned())?;
        bytes.offer(place.len());
        offset.set(place.start)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        api: &Api,
        blocks: Out<c_int>,
        kernel: usize,
        threads: c_int,
        shared_bytes: usize,
    ) -> Answer {
        blocks.set(resident_blocks(api, kernel, threads, shared_bytes)?)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        api: &Api,
        blocks: Out<c_int>,
        kernel: usize,
        threads: c_int,
        shared_bytes: usize,
        flags: u32,
    ) -> Answer {
        require(flags < 2)?;
        blocks.set(resident_blocks(api, kernel, threads, shared_bytes)?)
    }

    fn cudaOccupancyAvailableDynamicSMemPerBlock(
        api: &Api,
        bytes: Out<usize>,
        kernel: usize,
        blocks: c_int,
        threads: c_int,
    ) -> Answer {
        let function = require(blocks > 0 && threads > 0).and(api.kernel(kernel))?;
        let mut sizes = (0..=function.attributes().max_dynamic_shared_bytes as usize).rev();
        bytes.set(given(
            sizes.find(|&size| function.resident_blocks(threads as u32, size) >= blocks as u32),
        )?)
    }
);
