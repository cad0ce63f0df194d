//! Addresses, resolved to the memory that they point into but not yet checked against its bounds.

use tilesim_isa::gpu::SharedId;

use super::illegal;
use crate::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pointer {
    Global { buffer: usize, offset: i64 },
    Parameters { offset: i64 },
    Shared(SharedPointer),
    Local { lane: usize, offset: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedPointer {
    /// The rank of the block in its cluster.
    pub block: usize,
    pub offset: u32,
    pub origin: Option<SharedId>,
}

impl From<SharedPointer> for Pointer {
    fn from(pointer: SharedPointer) -> Self {
        Pointer::Shared(pointer)
    }
}

impl Pointer {
    /// So many bytes further on, in the same memory.
    pub fn displaced(mut self, bytes: i64) -> Pointer {
        match &mut self {
            Pointer::Global { offset, .. } | Pointer::Parameters { offset } => *offset += bytes,
            Pointer::Shared(SharedPointer { offset, .. }) | Pointer::Local { offset, .. } => {
                *offset = offset.wrapping_add(bytes as u32)
            }
        }
        self
    }

    /// `alignment` is a power of two. Every buffer starts on a larger one.
    #[inline]
    pub fn aligned(self, alignment: u32, what: &str) -> Result<Pointer, Fault> {
        let offset = match self {
            Pointer::Global { offset, .. } | Pointer::Parameters { offset } => offset as u32,
            Pointer::Shared(SharedPointer { offset, .. }) | Pointer::Local { offset, .. } => offset,
        };
        match offset & (alignment - 1) {
            0 => Ok(self),
            excess => Err(illegal(format!(
                "the address of {what} must be a multiple of {alignment}, but it is {excess} bytes past one"
            ))),
        }
    }
}

impl SharedPointer {
    pub fn aligned(self, alignment: u32, what: &str) -> Result<SharedPointer, Fault> {
        Pointer::from(self).aligned(alignment, what).map(|_| self)
    }
}
