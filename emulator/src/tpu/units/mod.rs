//! What executes. A unit changes memory through the [`Bus`], and tells it what it has done.

mod bus;
pub(super) mod compute;
pub(super) mod delays;
pub(super) mod dma;
pub(super) mod indirect;
pub(super) mod mxu;
pub(super) mod pipeline;
pub(super) mod print;

pub(super) use self::bus::Bus;
