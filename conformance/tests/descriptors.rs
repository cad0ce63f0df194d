//! What no H100 record reaches of matrix descriptors: their encoding, and the modes of 9.7.16.4.1.

use tilesim_isa::gpu::Swizzle;
use tilesim_isa::gpu::descriptor::{BadDescriptor, MatrixDescriptor};

#[test]
fn each_swizzle_mode_is_read_or_refused() {
    let swizzle = |mode: u64| MatrixDescriptor::of_tcgen05(mode << 61).map(|read| read.swizzle);
    let modes = [Swizzle::None, Swizzle::Bytes128, Swizzle::Bytes64, Swizzle::Bytes32];
    assert_eq!([0, 2, 4, 6].map(swizzle), modes.map(Ok));
    assert_eq!(swizzle(1), Ok(Swizzle::Bytes128));
    let with_base_offset = MatrixDescriptor::of_tcgen05(1 << 61 | 1 << 49);
    assert!(matches!(with_base_offset, Err(BadDescriptor::Unsupported(_))));
    for mode in [3, 5, 7] {
        assert!(matches!(swizzle(mode), Err(BadDescriptor::Invalid(_))), "{mode}");
    }
}

#[test]
fn an_absolute_leading_address_has_the_restrictions_of_the_manual() {
    let read = |bits: u64| MatrixDescriptor::of_tcgen05(bits | 1 << 52);
    let legal = read(2 << 61).unwrap();
    assert_eq!(legal.encode(), 2 << 61 | 1 << 52);
    assert!(matches!(legal.check_mn_major(1), Err(BadDescriptor::Invalid(_))));
    for bits in [0, 1 << 61, 4 << 61, 2 << 61 | 1 << 49] {
        assert!(matches!(read(bits), Err(BadDescriptor::Invalid(_))), "{bits:#x}");
    }
}

#[test]
fn each_field_is_encoded_in_its_place() {
    let descriptor = MatrixDescriptor {
        start: 0x1_2340,
        leading_offset: 0x2_0560,
        stride_offset: 0x3_7890,
        base_offset: 5,
        swizzle: Swizzle::Bytes64,
        wide_atoms: false,
        absolute_leading: false,
    };
    assert_eq!(descriptor.encode(), 0x800a_3789_2056_1234);
    for swizzle in Swizzle::ALL {
        let descriptor = MatrixDescriptor { swizzle, ..descriptor };
        assert_eq!(MatrixDescriptor::of_tcgen05(descriptor.encode()), Ok(descriptor));
    }
}
