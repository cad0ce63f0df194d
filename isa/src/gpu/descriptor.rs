//! Shared memory matrix descriptors (9.7.15.5.1.2.2 and 9.7.16.4.1).

use super::{Swizzle, TmaSwizzle};

/// Where one instruction's worth of a tensor core operand lies. Offsets are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixDescriptor {
    pub start: u32,
    pub leading_offset: u32,
    pub stride_offset: u32,
    pub base_offset: u32,
    pub swizzle: Swizzle,
    /// Whether the 128-byte swizzle moves 32 bytes at a time, and so repeats after four lines.
    pub wide_atoms: bool,
    /// Whether `leading_offset` is the address at which a row goes on after its line of 128 bytes.
    pub absolute_leading: bool,
}

/// Why a descriptor cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BadDescriptor {
    /// The manual forbids it; the text says why.
    Invalid(String),
    /// The descriptor, as a message names it, sets these `bits`, which must be zero.
    Reserved { descriptor: String, bits: u64 },
    /// It selects this feature, which tilesim lacks.
    Unsupported(&'static str),
}

impl MatrixDescriptor {
    pub fn of_wgmma(bits: u64) -> Self {
        let field = |shift: u32| ((bits >> shift) as u32 & 0x3fff) << 4;
        MatrixDescriptor {
            start: field(0),
            leading_offset: field(16),
            stride_offset: field(32),
            base_offset: (bits >> 49) as u32 & 7,
            swizzle: match bits >> 62 {
                0 => Swizzle::None,
                1 => Swizzle::Bytes128,
                2 => Swizzle::Bytes64,
                _ => Swizzle::Bytes32,
            },
            wide_atoms: false,
            absolute_leading: false,
        }
    }

    /// Blackwell keeps Hopper's fields, and adds two modes. The manual also wants 0b001 in bits 46
    /// to 48, but Mosaic leaves them zero in kernels that run on the chip, so bit 46 is not read.
    pub fn of_tcgen05(bits: u64) -> Result<Self, BadDescriptor> {
        const RESERVED: u64 = (0b11 << 47) | (0xff << 53);
        if bits & RESERVED != 0 {
            let descriptor = format!("matrix descriptor {bits:#018x}");
            return Err(BadDescriptor::Reserved { descriptor, bits: bits & RESERVED });
        }
        let invalid =
            |why| Err(BadDescriptor::Invalid(format!("matrix descriptor {bits:#018x} {why}")));
        match (bits >> 61, (bits >> 52) & 1) {
            (3 | 5 | 7, _) => invalid("has an invalid swizzle mode"),
            (2, 1) if (bits >> 49) & 7 == 0 => {
                Ok(Self { absolute_leading: true, ..Self::of_wgmma(bits) })
            }
            (_, 1) => invalid(
                "has an absolute leading address, which needs the 128-byte swizzle and no base offset",
            ),
            (1, _) if (bits >> 49) & 7 != 0 => {
                Err(BadDescriptor::Unsupported("a base offset in the swizzle with 32-byte atoms"))
            }
            (1, _) => {
                Ok(Self { swizzle: Swizzle::Bytes128, wide_atoms: true, ..Self::of_wgmma(bits) })
            }
            _ => Ok(Self::of_wgmma(bits)),
        }
    }

    /// Whether `tcgen05` can read rows of `bytes` bytes through this descriptor. The manual and
    /// CUTLASS give no layout for the forms refused here.
    pub fn check_k_major(&self, bytes: u32) -> Result<(), BadDescriptor> {
        let what = match self.swizzle {
            _ if self.wide_atoms => "a K-major operand in the swizzle with 32-byte atoms",
            _ if self.absolute_leading && bytes != 48 && self.start % 128 + bytes > 128 => {
                "a row that goes on at an absolute leading address, unless K = 96"
            }
            Swizzle::Bytes32 if bytes == 48 => "K = 96 in the 32-byte swizzle",
            Swizzle::Bytes32 if bytes > 32 => {
                "a sparse MMA whose K-major B has the 32-byte swizzle"
            }
            _ => return Ok(()),
        };
        Err(BadDescriptor::Unsupported(what))
    }

    /// Whether `tcgen05.mma` can transpose elements of `bytes` bytes through it (9.7.16.10.3).
    pub fn check_mn_major(&self, bytes: usize) -> Result<(), BadDescriptor> {
        let why = match (bytes == 4, self.wide_atoms) {
            _ if self.absolute_leading => "an absolute leading address needs a K-major operand",
            (true, false) => "MN-major tf32 needs the 128-byte swizzle with 32-byte atoms",
            (false, true) => "only tf32 can be MN-major in the 128-byte swizzle with 32-byte atoms",
            _ => return Ok(()),
        };
        Err(BadDescriptor::Invalid(why.to_owned()))
    }

    /// The bits, which both generations read alike. Offsets must be multiples of 16 below 2^18.
    pub fn encode(&self) -> u64 {
        let swizzle: u64 = match self.swizzle {
            _ if self.wide_atoms => 1,
            Swizzle::None => 0,
            Swizzle::Bytes128 => 2,
            Swizzle::Bytes64 => 4,
            Swizzle::Bytes32 => 6,
        };
        let fields = [
            (0, self.start >> 4),
            (16, self.leading_offset >> 4),
            (32, self.stride_offset >> 4),
            (49, self.base_offset),
            (52, self.absolute_leading.into()),
        ];
        fields.into_iter().map(|(shift, value)| u64::from(value) << shift).sum::<u64>()
            + (swizzle << 61)
    }

    /// The address of byte `k_byte` of row `row` of a K-major operand.
    #[inline(always)]
    pub fn k_major(&self, row: u32, k_byte: u32) -> u32 {
        let span = self.swizzle.span();
        let along_rows = (row % 8) * span + (row / 8) * self.stride_offset;
        if self.absolute_leading
            && let Some(beyond) = (self.start % span + k_byte).checked_sub(span)
        {
            return self.swizzle.apply(self.leading_offset + along_rows + beyond, 0);
        }
        self.locate(along_rows + k_byte % span + (k_byte / span) * self.leading_offset)
    }

    /// The address of byte `row_byte` of the elements at depth `k` of an MN-major operand.
    #[inline(always)]
    pub fn mn_major(&self, row_byte: u32, k: u32) -> u32 {
        let span = self.swizzle.span();
        let (row_step, k_step) = match self.swizzle {
            Swizzle::None => (self.stride_offset, self.leading_offset),
            _ => (self.leading_offset, self.stride_offset),
        };
        let along_rows = row_byte % span + (row_byte / span) * row_step;
        if self.wide_atoms {
            let address = self.start + along_rows + (k % 4) * span + (k / 4) * k_step;
            return TmaSwizzle::Atoms32.apply(address);
        }
        self.locate(along_rows + (k % 8) * span + (k / 8) * k_step)
    }

    #[inline(always)]
    fn locate(&self, offset: u32) -> u32 {
        self.swizzle.apply(self.start + offset, self.base_offset)
    }
}
