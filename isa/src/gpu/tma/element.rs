//! The element types of tensor maps (5.5.1).

/// `CUtensorMapDataType`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TmaType {
    U8,
    U16,
    U32,
    S32,
    U64,
    S64,
    F16,
    F32,
    F64,
    Bf16,
    F32Ftz,
    Tf32,
    Tf32Ftz,
    /// `.b4x16`: two to a byte, in both memories.
    Packed4,
    /// `.b4x16_p64`: in shared memory, 8 bytes of padding follow every sixteen.
    Padded4,
    /// `.b6x16_p32` for a load: 4 bytes of padding follow every sixteen. `.b6p2x16` for a store,
    /// which takes each from the low bits of a byte.
    Padded6,
}

impl TmaType {
    /// In the order of the driver's enumeration.
    pub const ALL: [TmaType; 16] = {
        use TmaType::*;
        [
            U8, U16, U32, S32, U64, S64, F16, F32, F64, Bf16, F32Ftz, Tf32, Tf32Ftz, Packed4,
            Padded4, Padded6,
        ]
    };

    /// In global memory.
    pub const fn bits(self) -> u64 {
        match self {
            TmaType::Packed4 | TmaType::Padded4 => 4,
            TmaType::Padded6 => 6,
            TmaType::U8 => 8,
            TmaType::U16 | TmaType::F16 | TmaType::Bf16 => 16,
            TmaType::U64 | TmaType::S64 | TmaType::F64 => 64,
            _ => 32,
        }
    }

    pub const fn shared_bits(self) -> u64 {
        if self.is_padded() { 8 } else { self.bits() }
    }

    pub const fn is_padded(self) -> bool {
        matches!(self, TmaType::Padded4 | TmaType::Padded6)
    }

    pub const fn is_float(self) -> bool {
        self as u8 >= TmaType::F16 as u8 && self.bits() >= 16
    }
}
