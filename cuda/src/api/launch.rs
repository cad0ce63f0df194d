//! Every form of a launch.

use std::cell::RefCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use tilesim_isa::Site;
use tilesim_runtime::context::{Answer, Code, Handle, KernelLaunch, Work};

use crate::boundary::{Api, api};
use crate::sites;
use crate::types::{Dim3, List, Out, given, require};

/// For each parameter, where its bytes are.
pub type Arguments = List<List<u8>>;

/// A `cudaLaunchConfig_t`.
#[repr(C)]
pub struct Configuration {
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: Handle,
    attributes: List<Attribute>,
    count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Attribute {
    id: u32,
    value: AttributeValue,
}

/// A `cudaLaunchAttributeValue`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct AttributeValue(pub [u32; 16]);

pub const COOPERATIVE: u32 = 2;
pub const CLUSTER: u32 = 4;
const SERIALIZATION: u32 = 6;
/// Both are recorded when the kernel has ended, which is as late as CUDA may.
const EVENTS: [u32; 2] = [7, 12];
/// Of caches, priorities and placement. A chip may also ignore the preferred size of clusters.
pub const HINTS: [u32; 10] = [0, 1, 3, 5, 8, 9, 10, 11, 14, 16];

struct Pushed(Dim3, Dim3, usize, Handle, Site);

// Neither is ever dropped, since a static object's destructor may launch after that.
thread_local! {
    /// The arguments of a `<<<…>>>` may launch kernels themselves.
    static PUSHED: ManuallyDrop<RefCell<Vec<Pushed>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static POPPED: ManuallyDrop<RefCell<Option<Site>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Without its parameters.
fn shaped(
    api: &Api,
    kernel: usize,
    [grid, block]: [Dim3; 2],
    shared_bytes: usize,
) -> Answer<KernelLaunch> {
    let (function, grid, block, parameters) = (api.kernel(kernel)?, grid.0, block.0, Vec::new());
    Ok(KernelLaunch {
        function,
        grid,
        block,
        cluster: None,
        shared_bytes,
        is_cooperative: false,
        may_start_early: false,
        parameters,
    })
}

fn bind(mut launch: KernelLaunch, arguments: Arguments) -> Answer<KernelLaunch> {
    let places = &launch.function.signature.parameters;
    for (place, argument) in places.iter().zip(arguments.read(places.len())?) {
        launch.parameters.resize(place.start, 0);
        launch.parameters.extend(argument.read(place.len())?);
    }
    Ok(launch)
}

pub fn plain(
    api: &Api,
    kernel: usize,
    sizes: [Dim3; 2],
    shared_bytes: usize,
    arguments: Arguments,
) -> Answer<KernelLaunch> {
    bind(shaped(api, kernel, sizes, shared_bytes)?, arguments)
}

pub fn apply(
    api: &Api,
    launch: &mut KernelLaunch,
    id: u32,
    AttributeValue(words): AttributeValue,
) -> Answer {
    match id {
        COOPERATIVE => launch.is_cooperative = words[0] != 0,
        CLUSTER => launch.cluster = Some([words[0], words[1], words[2]]),
        SERIALIZATION => launch.may_start_early = words[0] != 0,
        _ if HINTS.contains(&id) => {}
        // The rest change nothing at their defaults.
        13 | 17 | 18 if words[0] == 0 => {}
        _ => return api.lacks(format!("the launch attribute {id}")),
    }
    Ok(())
}

impl Configuration {
    /// Without its parameters, and with the events that it records.
    pub fn launch(&self, api: &Api, kernel: usize) -> Answer<(KernelLaunch, Vec<Handle>)> {
        let (mut launch, mut events) =
            (shaped(api, kernel, [self.grid, self.block], self.shared_bytes)?, Vec::new());
        for Attribute { id, value } in self.attributes.read(self.count as usize)? {
            match EVENTS.contains(&id) {
                true => events.push(Handle(value.0[0] as usize | (value.0[1] as usize) << 32)),
                false => apply(api, &mut launch, id, value)?,
            }
        }
        Ok((launch, events))
    }
}

fn submit(api: &Api, launch: KernelLaunch, stream: Handle, events: &[Handle]) -> Answer {
    let stream = api.stream(stream)?;
    api.call(|state, call| {
        state.submit(stream, call, Work::Launch(Arc::new(launch)))?;
        events.iter().try_for_each(|&event| state.record(event, stream, call, false))
    })
}

api!(
    fn __cudaPushCallConfiguration(
        api: &Api,
        grid: Dim3,
        block: Dim3,
        shared_bytes: usize,
        stream: Handle,
    ) -> Answer {
        let site = api.session.host.site().unwrap_or_else(sites::caller);
        PUSHED.with(|all| all.borrow_mut().push(Pushed(grid, block, shared_bytes, stream, site)));
        Ok(())
    }

    fn __cudaPopCallConfiguration(
        _: &Api,
        grid: Out<Dim3>,
        block: Out<Dim3>,
        shared_bytes: Out<usize>,
        stream: Out<Handle>,
    ) -> Answer {
        let pushed = PUSHED.with(|all| all.borrow_mut().pop()).ok_or(Code::MissingConfiguration)?;
        POPPED.with(|site| site.replace(Some(pushed.4)));
        grid.set(pushed.0)
            .and(block.set(pushed.1))
            .and(shared_bytes.set(pushed.2))
            .and(stream.set(pushed.3))
    }

    #[also = "_ptsz"]
    fn __cudaLaunchKernel(
        api: &Api,
        kernel: usize,
        grid: Dim3,
        block: Dim3,
        arguments: Arguments,
        shared_bytes: usize,
        stream: Handle,
    ) -> Answer {
        api.site.replace(POPPED.with(|site| site.take()));
        submit(api, plain(api, kernel, [grid, block], shared_bytes, arguments)?, stream, &[])
    }

    /// `-D__NV_LEGACY_LAUNCH` makes a `<<<…>>>` come here.
    #[also = "_ptsz"]
    fn cudaLaunchKernel(
        api: &Api,
        kernel: usize,
        grid: Dim3,
        block: Dim3,
        arguments: Arguments,
        shared_bytes: usize,
        stream: Handle,
    ) -> Answer {
        api.site.replace(POPPED.with(|site| site.take()));
        submit(api, plain(api, kernel, [grid, block], shared_bytes, arguments)?, stream, &[])
    }

    #[also = "_ptsz"]
    fn cudaLaunchCooperativeKernel(
        api: &Api,
        kernel: usize,
        grid: Dim3,
        block: Dim3,
        arguments: Arguments,
        shared_bytes: usize,
        stream: Handle,
    ) -> Answer {
        let launch = plain(api, kernel, [grid, block], shared_bytes, arguments)?;
        submit(api, KernelLaunch { is_cooperative: true, ..launch }, stream, &[])
    }

    #[also = "_ptsz"]
    fn cudaLaunchKernelExC(
        api: &Api,
        configuration: Option<&Configuration>,
        kernel: usize,
        arguments: Arguments,
    ) -> Answer {
        let (launch, events) = given(configuration)?.launch(api, kernel)?;
        submit(api, bind(launch, arguments)?, given(configuration)?.stream, &events)
    }

    /// A chip may hold fewer, since each cluster must fit one GPC.
    fn cudaOccupancyMaxActiveClusters(
        api: &Api,
        clusters: Out<c_int>,
        kernel: usize,
        configuration: Option<&Configuration>,
    ) -> Answer {
        let (launch, _) = given(configuration)?.launch(api, kernel)?;
        let blocks = launch
            .cluster_or_default()
            .ok_or(Code::InvalidClusterSize)?
            .into_iter()
            .fold(1, u32::saturating_mul);
        if blocks > launch.function.max_cluster() {
            return Err(Code::InvalidClusterSize);
        }
        clusters
            .set((launch.resident_blocks() * api.session.chip.multiprocessors / blocks) as c_int)
    }

    fn cudaOccupancyMaxPotentialClusterSize(
        api: &Api,
        blocks: Out<c_int>,
        kernel: usize,
        configuration: Option<&Configuration>,
    ) -> Answer {
        let (launch, _) = given(configuration)?.launch(api, kernel)?;
        require(!launch.block.contains(&0))?;
        let most = launch
            .function
            .signature
            .cluster
            .map_or(launch.function.max_cluster(), |it| it.iter().product());
        blocks.set(if launch.resident_blocks() == 0 { 0 } else { most as c_int })
    }
);
