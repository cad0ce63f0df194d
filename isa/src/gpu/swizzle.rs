//! The permutations that TMA and the tensor cores apply to shared memory.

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

/// The swizzles of a tensor map (5.5.7).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TmaSwizzle {
    /// Those with atoms of 16 bytes and a span that is a power of two.
    Chunks(Swizzle),
    /// A span of 128 bytes, in atoms of 32.
    Atoms32,
    /// The same, and on every odd line the halves of each chunk change places.
    Atoms32Flipped,
    /// A span of 128 bytes, in atoms of 64.
    Atoms64,
    /// The permutation of [`Swizzle::Bytes32`], over rows of 96 bytes.
    Bytes96,
}

impl From<Swizzle> for TmaSwizzle {
    fn from(swizzle: Swizzle) -> Self {
        TmaSwizzle::Chunks(swizzle)
    }
}

impl TmaSwizzle {
    pub const NONE: TmaSwizzle = TmaSwizzle::Chunks(Swizzle::None);

    /// In the order of `CUtensorMapSwizzle`, which lacks the last.
    pub const ALL: [TmaSwizzle; 8] = {
        use {Swizzle::*, TmaSwizzle::*};
        let [a, b, c, d] = [Chunks(None), Chunks(Bytes32), Chunks(Bytes64), Chunks(Bytes128)];
        [a, b, c, d, Atoms32, Atoms32Flipped, Atoms64, Bytes96]
    };

    /// The bytes that each row takes up, at the least.
    pub const fn span(self) -> u32 {
        match self {
            TmaSwizzle::Chunks(swizzle) => swizzle.span(),
            TmaSwizzle::Bytes96 => 96,
            _ => 128,
        }
    }

    pub const fn atom(self) -> u32 {
        match self {
            TmaSwizzle::Chunks(_) | TmaSwizzle::Bytes96 => 16,
            TmaSwizzle::Atoms32 | TmaSwizzle::Atoms32Flipped => 32,
            TmaSwizzle::Atoms64 => 64,
        }
    }

    pub fn of(span: u64, atom: u64, flips: bool) -> Option<TmaSwizzle> {
        let parts =
            |it: TmaSwizzle| (it.span().into(), it.atom().into(), it == Self::Atoms32Flipped);
        Self::ALL.into_iter().find(|&it| parts(it) == (span, atom, flips))
    }

    /// The values of `tensormap.replace` for `.swizzle_mode` and `.swizzle_atomicity`.
    pub const fn fields(self) -> [u8; 2] {
        match self {
            TmaSwizzle::Chunks(swizzle) => [swizzle as u8, 0],
            TmaSwizzle::Atoms32 => [3, 1],
            TmaSwizzle::Atoms32Flipped => [3, 2],
            TmaSwizzle::Atoms64 => [3, 3],
            TmaSwizzle::Bytes96 => [4, 0],
        }
    }

    /// Without a swizzle, the atomicity says nothing.
    pub fn of_fields(fields: [u8; 2]) -> Option<TmaSwizzle> {
        Self::ALL.into_iter().find(|it| fields[0] == 0 || it.fields() == fields)
    }

    /// Where the byte at the shared `address` really is.
    #[inline(always)]
    pub const fn apply(self, address: u32) -> u32 {
        let line = address >> 7;
        match self {
            TmaSwizzle::Chunks(swizzle) => swizzle.apply(address, 0),
            TmaSwizzle::Atoms32 => address ^ (line & 3) << 5,
            TmaSwizzle::Atoms32Flipped => address ^ (line & 3) << 5 ^ (line & 1) << 3,
            TmaSwizzle::Atoms64 => address ^ (line & 1) << 6,
            TmaSwizzle::Bytes96 => Swizzle::Bytes32.apply(address, 0),
        }
    }
}

impl std::fmt::Display for TmaSwizzle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (*self, self.span(), self.atom()) {
            (Self::NONE, ..) => write!(f, "no swizzle"),
            (_, span, 16) => write!(f, "the {span}-byte swizzle"),
            (Self::Atoms32Flipped, ..) => write!(f, "the swizzle with an 8-byte flip"),
            (_, _, atom) => write!(f, "the swizzle with {atom}-byte atoms"),
        }
    }
}
