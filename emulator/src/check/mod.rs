//! What the checkers of GPUs and TPUs share: happens-before, the stores of shadow state, and waivers.
//!
//! The model is that of FastTrack (Flanagan and Freund, 2009). Whatever completes in order is a
//! *timeline*: a warp, a core, a queue of copies. An access leaves a [`Record`] with the [`Epoch`]
//! in which it completes, and races with a later one whose [`Agent`] has not acquired that epoch.
//! Unlike FastTrack, it keeps every read that is not superseded as a record, so that a report can
//! name both lines.

mod budget;
mod clock;
mod non_finite;
mod ranges;
mod record;
pub(crate) mod shadow;
mod waiver;

pub use self::budget::Budget;
pub use self::clock::{Agent, Clock, Epoch};
pub(crate) use self::non_finite::NonFinite;
pub(crate) use self::ranges::Ranges;
pub use self::record::{AccessKind, Completion, Record};
pub use self::waiver::{Row, WAIVERS, Waiver, Waivers};
