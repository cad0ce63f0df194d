//! Tensor copies, with every kind of map.

use proptest::prelude::*;
use tilesim_ops::config::async_copy::Direction;
use tilesim_ops::config::tensor_copy::{Reduction, TensorCopy};

use crate::reference::tensor_copy::ELEMENT_BITS;

/// Copies that mostly pass their check on some chip. Their boxes often leave the tensor.
pub fn legal_tensor_copy() -> impl Strategy<Value = TensorCopy> {
    any::<u64>().prop_map(|seed| draw(&mut fastrand::Rng::with_seed(seed)))
}

/// A [`legal_tensor_copy`] in which one field has been replaced, with a number from `size`.
pub fn near_tensor_copy(size: BoxedStrategy<u64>) -> impl Strategy<Value = TensorCopy> {
    (legal_tensor_copy(), 0..14u8, 0..5usize, size).prop_map(|(mut copy, field, axis, size)| {
        let (rank, small) = (copy.shape.len(), size % 17);
        match field {
            0 => copy.element_type = small as u32,
            1 => copy.shape[axis % rank] = size,
            2 => copy.box_shape.iter_mut().rev().skip(axis % 2).take(1).for_each(|it| *it = size),
            3 => copy.strides = Some(vec![size; rank - 1]),
            4 => copy.element_strides = Some(vec![small; rank]),
            5 => copy.swizzle = Some(16 * (small % 9)),
            6 => copy.swizzle_atom = Some(16 * (small % 5)),
            7 => copy.swizzle_flip ^= true,
            8 => copy.interleave = Some(16 * (small % 4)),
            9 => copy.start = Some(vec![(size as i32).wrapping_sub(9); rank]),
            10 => copy.lower_corner = Some(vec![(size as i16).wrapping_sub(9); axis]),
            11 => copy.halo = Some(size as u16),
            12 => copy.fill_nan ^= true,
            _ => copy.direction = Direction::SmemToGmem,
        }
        copy
    })
}

fn draw(random: &mut fastrand::Rng) -> TensorCopy {
    const SWIZZLES: [(u64, u64); 8] =
        [(16, 16), (16, 16), (32, 16), (64, 16), (96, 16), (128, 16), (128, 32), (128, 64)];
    let element_type = if random.u8(..3) == 0 { random.usize(13..16) } else { random.usize(..13) };
    let (bits, is_padded) = (ELEMENT_BITS[element_type], element_type > 13);
    let (is_im2col, stores) = (random.u8(..5) < 2, element_type != 14 && random.u8(..3) == 0);
    let wide = is_im2col && !stores && random.bool();
    let interleave = (!is_padded && !wide && random.u8(..5) == 0).then(|| 16 * random.u64(1..=2));
    let rank = random.usize(if is_im2col || interleave.is_some() { 3 } else { 1 }..=5);
    let (swizzle, atom) = match interleave {
        Some(bytes) => (bytes, 16),
        None if wide && !is_padded => SWIZZLES[random.usize(3..7)],
        None if is_padded => SWIZZLES[[5, 6, 0][random.usize(..3 - usize::from(wide))]],
        None => SWIZZLES[random.usize(..SWIZZLES.len())],
    };
    // A row starts at a multiple of `step` elements or slices, and has a multiple of `chunk`.
    let chunk = if is_padded { 128 } else { 128 / bits };
    let step = if interleave.is_some() { 1 } else { chunk };
    let most = if is_padded || interleave.is_some() { 1 } else { (swizzle / 16).max(2) };
    let row = chunk * random.u64(1..=most.min(if swizzle == 16 { 2 } else { swizzle / 16 }));

    let mut list = |count: usize, range: std::ops::Range<i32>| -> Vec<i32> {
        (0..count).map(|_| random.i32(range.clone())).collect()
    };
    let unsigned = |list: Vec<i32>| -> Vec<u64> { list.into_iter().map(|it| it as u64).collect() };
    let mut copy = TensorCopy::new(element_type as u32, &unsigned(list(rank, 2..5)), &[]);
    copy.box_shape = unsigned(if is_im2col { list(1, 1..20) } else { list(rank - 1, 1..4) });
    copy.box_shape.push(row);
    let mut start = list(rank, if stores || is_im2col { 0 } else { -1 }..2);
    start[rank - 1] *= step as i32;
    let steps = unsigned(list(rank, 1..3));
    if is_im2col {
        let spatial = if wide { 1 } else { rank - 2 };
        let corner = |list: Vec<i32>| Some(list.into_iter().map(|it| it as i16).collect());
        copy.lower_corner = corner(list(spatial, if stores { 0 } else { -2 }..1));
        copy.upper_corner = corner(list(spatial, 0..if stores { 1 } else { 3 }));
        copy.offsets =
            (!stores).then(|| list(spatial, 0..3).into_iter().map(|it| it as u16).collect());
    }
    let picked = list(4, if stores { 0 } else { -1 }..5);
    copy.start = Some(start);
    copy.element_strides = (random.u8(..3) == 0).then_some(steps);
    if is_im2col && copy.shape.iter().all(|&size| size > 2) {
        copy.upper_corner.iter_mut().flatten().for_each(|it| *it -= 1);
    }
    if interleave.is_none() {
        let ragged =
            if is_padded || rank > 1 && random.bool() { 0 } else { random.u64(..chunk / 2) * 2 };
        copy.shape[rank - 1] = (copy.shape[rank - 1] - 1) * row - ragged;
    }
    let row_bits = copy.shape[rank - 1] * interleave.map_or(bits, |bytes| 8 * bytes);
    let mut strides = vec![row_bits.div_ceil(256) * 32; rank - 1];
    (1..rank - 1).rev().for_each(|axis| strides[axis - 1] = strides[axis] * copy.shape[axis]);
    copy.strides = (!row_bits.is_multiple_of(256)).then_some(strides);
    (copy.swizzle, copy.swizzle_atom) = (Some(swizzle), (atom > 16).then_some(atom));
    copy.swizzle_flip = atom == 32 && !(stores || wide || is_padded) && random.bool();
    copy.fill_nan = (6..13).contains(&element_type) && random.bool();
    (copy.interleave, copy.wide) = (interleave, wide);
    (copy.halo, copy.w128) =
        (wide.then(|| random.u16(..4)), wide && swizzle != 96 && random.bool());
    if stores {
        copy.direction = Direction::SmemToGmem;
        let op = Reduction::NAMED[random.usize(..Reduction::NAMED.len())].1;
        copy.reduction_op = (matches!(element_type, 2 | 3) && random.bool()).then_some(op);
    }
    if rank == 2 && copy.reduction_op.is_none() && random.bool() {
        (copy.box_shape[0], copy.rows) = (1, picked.try_into().ok());
    }
    copy
}
