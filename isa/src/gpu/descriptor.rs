//! Shared memory matrix descriptors (9.7.15.5.1.2.2 and 9.7.16.4.1).

use super::Swizzle;

/// Where one instruction's worth of a tensor core operand lies. Offsets are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixDescriptor {
    pub start: u32,
    pub leading_offset: u32,
    pub stride_offset: u32,
    pub base_offset: u32,
    pub swizzle: Swizzle,
}

/// Why a descriptor cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BadDescriptor {
    /// The manual forbids it; the text says why.
    Invalid(String),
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
        }
    }

    /// Blackwell keeps Hopper's fields, and adds two modes. The manual also wants 0b001 in bits 46
    /// to 48, but Mosaic leaves them zero in kernels that run on the chip, so they are not read.
    pub fn of_tcgen05(bits: u64) -> Result<Self, BadDescriptor> {
        let invalid =
            |why| Err(BadDescriptor::Invalid(format!("matrix descriptor {bits:#018x} {why}")));
        match (bits >> 61, (bits >> 52) & 1) {
            (3 | 5 | 7, _) => invalid("has an invalid swizzle mode"),
            (_, 1) => invalid("has an absolute leading address, which needs sm_103a"),
            (1, _) => Err(BadDescriptor::Unsupported("the 128-byte swizzle with 32-byte atoms")),
            _ => Ok(Self::of_wgmma(bits)),
        }
    }

    /// The bits, which both generations read alike. Offsets must be multiples of 16 below 2^18.
    pub fn encode(&self) -> u64 {
        let swizzle: u64 = match self.swizzle {
            Swizzle::None => 0,
            Swizzle::Bytes128 => 1,
            Swizzle::Bytes64 => 2,
            Swizzle::Bytes32 => 3,
        };
        let fields = [
            (0, self.start >> 4),
            (16, self.leading_offset >> 4),
            (32, self.stride_offset >> 4),
            (49, self.base_offset),
        ];
        fields.into_iter().map(|(shift, value)| u64::from(value) << shift).sum::<u64>()
            + (swizzle << 62)
    }

    /// The address of byte `k_byte` of row `row` of a K-major operand.
    #[inline(always)]
    pub fn k_major(&self, row: u32, k_byte: u32) -> u32 {
        let span = self.swizzle.span();
        let along_rows = (row % 8) * span + (row / 8) * self.stride_offset;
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
        self.locate(
            row_byte % span + (row_byte / span) * row_step + (k % 8) * span + (k / 8) * k_step,
        )
    }

    #[inline(always)]
    fn locate(&self, offset: u32) -> u32 {
        self.swizzle.apply(self.start + offset, self.base_offset)
    }
}
