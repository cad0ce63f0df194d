//! Which memories each address of an instruction may point into. The manual leaves any other undefined.

use tilesim_isa::gpu::mbarrier::MbarrierOp;
use tilesim_isa::gpu::memory::{FillOp, MemoryOp};
use tilesim_isa::gpu::tcgen05::Tcgen05Op;
use tilesim_isa::gpu::thread_async::ThreadAsyncOp;
use tilesim_isa::gpu::tma::{BulkCopy, TmaOp};
use tilesim_isa::gpu::{Op, Window};

/// The window of the parameters lies within the global one (6.4.1.1).
const GLOBAL: Window = Window::GLOBAL.or(Window::PARAMETERS);
const READ_ONLY: Window = Window::CONSTANT.or(Window::PARAMETERS);

fn named(modifier: &str) -> Option<Window> {
    Some(match modifier {
        "global" | "multimem" => GLOBAL,
        "const" => Window::CONSTANT,
        "param::entry" => Window::PARAMETERS,
        // The parameters of a call are on the stack.
        "param" | "param::func" => Window::PARAMETERS.or(Window::LOCAL),
        "shared" | "shared::cta" => Window::OWN_SHARED,
        "shared::cluster" => Window::CLUSTER,
        "local" => Window::LOCAL,
        _ => return None,
    })
}

/// Sets the windows of an operation that `opcode` has been lowered to.
pub(super) fn confine(op: &mut Op, opcode: &str) {
    // Of two state spaces, the first is the destination's and the second the source's.
    let stated = || opcode.split('.').filter_map(named);
    let target = |generic| stated().next().unwrap_or(generic);
    let source = |generic| stated().next_back().unwrap_or(generic);
    match op {
        Op::Memory(MemoryOp::Store { address, .. } | MemoryOp::Atomic { address, .. })
            if opcode.split('.').any(|part| part == "async") =>
        {
            address.window = Window::GLOBAL
        }
        Op::Memory(MemoryOp::Load { address, .. }) => address.window = source(Window::ANY),
        Op::Memory(MemoryOp::Store { address, .. }) => {
            address.window = target(Window::ANY.without(Window::CONSTANT))
        }
        // 9.7.13.5
        Op::Memory(MemoryOp::Atomic { address, .. } | MemoryOp::WideAtomic { address, .. }) => {
            let is_vector = opcode.split('.').any(|part| matches!(part, "v2" | "v4" | "v8"));
            let generic = if is_vector { GLOBAL } else { GLOBAL.or(Window::CLUSTER) };
            let window = Some(target(generic)).filter(|&it| generic.contains(it));
            address.window = window.unwrap_or(generic).without(READ_ONLY);
        }
        Op::Memory(
            MemoryOp::LoadMatrix { address, .. } | MemoryOp::StoreMatrix { address, .. },
        ) => address.window = Window::OWN_SHARED,
        Op::Fill(FillOp::Zeros { address, .. }) => address.window = Window::OWN_SHARED,
        Op::Fill(FillOp::Discard { address }) => address.window = Window::GLOBAL,
        Op::Mbarrier(mbarrier) => {
            mbarrier.address.window = match mbarrier.op {
                MbarrierOp::Init { .. } | MbarrierOp::Layout { .. } | MbarrierOp::Invalidate => {
                    Window::OWN_SHARED
                }
                // The unit refuses a wait for a peer's, however it is spelt.
                MbarrierOp::Wait { .. } | MbarrierOp::Test { .. } => Window::CLUSTER,
                _ => target(Window::CLUSTER),
            }
        }
        Op::ThreadAsync(op) => match &mut **op {
            ThreadAsyncOp::Copy { dst, src, .. } => {
                (dst.window, src.window) = (Window::OWN_SHARED, GLOBAL)
            }
            ThreadAsyncOp::Arrive { mbarrier, .. } => mbarrier.window = Window::OWN_SHARED,
            ThreadAsyncOp::Store { dst, mbarrier, .. } => {
                (dst.window, mbarrier.window) = (Window::CLUSTER, Window::CLUSTER)
            }
            _ => {}
        },
        Op::Tma(op) => match &mut **op {
            TmaOp::TensorLoad { dst, src, .. } => {
                (dst.window, src.tensor_map.window) = (target(Window::CLUSTER), Window::TENSOR_MAP)
            }
            TmaOp::TensorStore { dst, src, .. } => {
                (dst.tensor_map.window, src.window) = (Window::TENSOR_MAP, Window::OWN_SHARED)
            }
            // From shared memory to shared memory, a copy must go to another block (9.7.9.25.4.1).
            TmaOp::Copy(BulkCopy { dst, src, reducer: None, .. })
                if stated().all(|it| Window::CLUSTER.contains(it)) =>
            {
                (dst.window, src.window) = (Window::PEER_SHARED, Window::OWN_SHARED)
            }
            TmaOp::Copy(BulkCopy { dst, src, .. }) => {
                (dst.window, src.window) = (target(Window::ANY), source(Window::ANY))
            }
            _ => {}
        },
        Op::Tcgen05(op) => {
            if let Tcgen05Op::Alloc { result, .. } = &mut **op {
                result.window = Window::OWN_SHARED
            }
        }
        Op::TryCancel { response, mbarrier, .. } => {
            (response.window, mbarrier.window) = (Window::OWN_SHARED, Window::OWN_SHARED)
        }
        _ => {}
    }
}
