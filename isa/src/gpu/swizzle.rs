//! The permutation of 16-byte chunks that TMA and the tensor cores apply to shared memory.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Swizzle {
    #[default]
    None,
    Bytes32,
    Bytes64,
    Bytes128,
}

impl Swizzle {
    pub const ALL: [Swizzle; 4] =
        [Swizzle::None, Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128];

    /// The bytes within which chunks change places: 16 if they do not.
    pub const fn span(self) -> u32 {
        16 << self as u32
    }

    pub fn from_span(bytes: u64) -> Option<Swizzle> {
        Self::ALL.into_iter().find(|swizzle| u64::from(swizzle.span()) == bytes)
    }

    /// Where the byte at `address` really is. The pattern follows the shared address itself, not
    /// the offset within a tile, and starts `base_offset` lines of 128 bytes late.
    #[inline(always)]
    pub const fn apply(self, address: u32, base_offset: u32) -> u32 {
        let line = (address >> 7).wrapping_sub(base_offset);
        address ^ ((line << 4) & (self.span() - 1))
    }
}
