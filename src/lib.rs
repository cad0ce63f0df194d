//! Runs Ampere, Hopper, Blackwell and TPU kernels on a CPU.
//!
//! For a whole kernel, a [`Launch`] describes it as JAX lowered it. [`Kernel::lower`] reads it once,
//! and [`Kernel::run`] executes it on plain byte buffers. What is wrong with it comes back as a
//! [`Finding`], which serde can serialise and [`render`] lays out for people.
//!
//! A PTX kernel runs in the same way, starting from [`Launch::of_ptx`]:
//!
//! ```
//! use tilesim::{Buffers, Kernel, Launch, Options, Param, PtxCall, Report};
//!
//! let module = "
//!     .version 8.0 .target sm_90 .address_size 64
//!     .entry count(.param .u64 out) {
//!         .reg .b32 thread; .reg .b64 place;
//!         mov.u32 thread, %tid.x;
//!         ld.param.u64 place, [out];
//!         mad.wide.u32 place, thread, 1, place;
//!         st.global.u8 [place], thread;
//!     }";
//! let call = PtxCall::new("count", &[1], &[4], vec![Param::buffer("out", "uint8".parse()?, &[4])]);
//! let kernel = Kernel::lower(Launch::of_ptx("h100".parse()?, module.into(), call))?;
//!
//! let mut out = [0; 4];
//! let buffers = Buffers { inputs: vec![], outputs: vec![&mut out] };
//! let mut report = Report::default();
//! kernel.run(buffers, &Options::default(), &mut report)?;
//! assert_eq!(out, [0, 1, 2, 3]);
//! assert!(report.verdict.is_some_and(|verdict| verdict.deterministic));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For one copy, MMA or block pipeline, [`config`] says whether it is legal and [`single`] runs it.
//!
//! The default feature `cli` is the `tilesim` command. A library needs none of it.

#![warn(missing_docs)]

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

pub use tilesim_emulator::{
    Actor, Buffers, Checks, Finding, Ignore, Interrupt, Kind, Options, Party, Progress, Reason,
    Report, Require, Severity, StandIn, Verdict,
};
pub use tilesim_frontend::{
    Array, Launch, MeshAxis, Param, Pointer, PtxCall, Scratch, ScratchMemory, TensorMapParam,
};
pub use tilesim_isa::gpu::ElementLayout;
pub use tilesim_isa::number::{Dtype, Float};
pub use tilesim_isa::target::Chip;
pub use tilesim_isa::{Producer, Site, Target, Unsupported};
pub use tilesim_runtime::{Error, Kernel, render};
pub use {half, ndarray};

/// Single operations as plain data, and JAX's checks for them.
///
/// ```
/// use tilesim::config::async_copy::AsyncCopy;
/// use tilesim::config::{Check, Class, Rule};
///
/// let h100 = "h100".parse()?;
/// let mut copy = AsyncCopy::new(&[128, 128], "float32".parse()?, &[64, 64]);
/// copy.swizzle = Some(128);
///
/// let refusal = copy.check(h100).unwrap_err();
/// assert_eq!(refusal.class(), Class::ValueError);
/// assert!(refusal.to_string().starts_with("Async copies with swizzle=128 require"));
/// assert!(copy.suggestion(h100).unwrap().check(h100).is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub mod config {
    pub use tilesim_ops::config::{
        Change, Check, Class, Config, Explanation, Operation, Refusal, Rule, Semantics, Verdict,
        async_copy, block_spec, mma, splat_store, tensor_copy, tmem_ref, tpu_pipeline,
    };
    pub use tilesim_ops::read::{ConfigFile, ReadError, Record, Syntax};
}

/// Runs single operations on host arrays, through the units that whole kernels use.
///
/// ```
/// use tilesim::config::mma::Wgmma;
/// use tilesim::half::bf16;
/// use tilesim::ndarray::Array2;
/// use tilesim::single::{MmaInputs, wgmma};
///
/// let lhs = Array2::from_elem((64, 64), bf16::from_f32(0.5));
/// let rhs = Array2::from_elem((64, 128), bf16::from_f32(3.0));
/// let mma = Wgmma::new(64, 128, 64, "bf16".parse()?);
///
/// let product = wgmma(&mma, "h100".parse()?, &MmaInputs::new(lhs, rhs))?;
/// assert_eq!(product.to_array::<f32>().unwrap()[[5, 7]], 96.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub mod single {
    pub use tilesim_emulator::Stop;
    pub use tilesim_ops::single::{
        AsyncCopyResult, BlockPipeline, BlockSpecResult, Blocks, Element, Event, Failure,
        MmaInputs, PipelineResult, SplatStoreResult, Tensor, TensorCopyResult, TmemResult, Window,
        async_copy, async_copy_inputs, block_spec, block_spec_inputs, splat_store,
        splat_store_inputs, tcgen05_mma, tcgen05_mma_inputs, tcgen05_mma_unchecked, tensor_copy,
        tensor_copy_inputs, tmem_ref, tmem_ref_inputs, tpu_pipeline, tpu_pipeline_inputs, wgmma,
        wgmma_inputs,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../docs/reference/rust.md")]
struct RustPage;
