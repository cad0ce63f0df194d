//! A call of the host, and what comes of it.

use std::sync::Arc;

use tilesim_emulator::{Actor, Fault, Finding, Stop};
use tilesim_frontend::Launch;
use tilesim_isa::Site;

use crate::outcome::Outcome;

/// A `cudaError_t` other than success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidValue = 1,
    MemoryAllocation = 2,
    InitializationError = 3,
    InvalidConfiguration = 9,
    InvalidPitchValue = 12,
    InvalidSymbol = 13,
    InvalidMemcpyDirection = 21,
    MissingConfiguration = 52,
    InvalidDeviceFunction = 98,
    NoDevice = 100,
    InvalidDevice = 101,
    NoKernelImageForDevice = 209,
    UnsupportedLimit = 215,
    InvalidPtx = 218,
    FileNotFound = 301,
    InvalidResourceHandle = 400,
    IllegalState = 401,
    SymbolNotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    LaunchOutOfResources = 701,
    PeerAccessAlreadyEnabled = 704,
    PeerAccessNotEnabled = 705,
    Assert = 710,
    HostMemoryAlreadyRegistered = 712,
    HostMemoryNotRegistered = 713,
    IllegalInstruction = 715,
    MisalignedAddress = 716,
    LaunchFailure = 719,
    CooperativeLaunchTooLarge = 720,
    TensorMemoryLeak = 721,
    NotPermitted = 800,
    NotSupported = 801,
    StreamCaptureUnsupported = 900,
    StreamCaptureInvalidated = 901,
    StreamCaptureMerge = 902,
    StreamCaptureUnmatched = 903,
    StreamCaptureUnjoined = 904,
    StreamCaptureIsolation = 905,
    StreamCaptureImplicit = 906,
    CapturedEvent = 907,
    StreamCaptureWrongThread = 908,
    GraphExecUpdateFailure = 910,
    InvalidClusterSize = 912,
    Unknown = 999,
}

pub type Answer<T = ()> = Result<T, Code>;

/// Names a stream, an event, a graph or a node. None is given out twice, so a stale one is told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct Handle(pub usize);

impl Handle {
    /// As a stream, the default one.
    pub const NULL: Handle = Handle(0);
    pub const LEGACY_STREAM: Handle = Handle(1);
    pub const THREADS_STREAM: Handle = Handle(2);
    /// Below it are those of the GPUs' legacy streams.
    pub(super) const FIRST: Handle = Handle(0x1000);

    pub(super) fn legacy_stream(gpu: usize) -> Handle {
        Handle(16 * (gpu + 1))
    }

    pub(super) fn advance(&mut self) -> Handle {
        self.0 += 16;
        *self
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    /// Such as `cudaMemcpy`.
    pub function: &'static str,
    pub site: Site,
    /// The calling thread's current one.
    pub gpu: usize,
}

impl Call {
    /// `fault` must have a kind.
    pub(super) fn finding(&self, fault: Fault) -> Finding {
        match fault.at(&self.site, Actor::Host { work: format!("`{}`", self.function) }) {
            Stop::Finding(finding) => *finding,
            _ => unreachable!("the fault has a kind"),
        }
    }
}

/// Something for the program's user.
pub struct Notice {
    pub launch: Option<Launched>,
    pub outcome: Outcome,
}

#[derive(Clone)]
pub struct Launched {
    /// Without the module's text.
    pub launch: Arc<Launch>,
    pub ptx: Arc<str>,
    /// Whether it took the results of an earlier launch with the same inputs, and did not run.
    pub is_repeat: bool,
}
