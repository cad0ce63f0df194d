//! A SparseCore's operations across the lanes of a row.

use tilesim_isa::tpu::Across;

use super::elementwise;

pub(super) fn row(how: Across, out: &mut [u32], values: &[u32], mask: &[u32]) {
    let equals = |lane: usize, others: std::ops::Range<usize>| {
        others.filter(|&it| mask[it] != 0 && values[it] == values[lane]).count()
    };
    match how {
        Across::Scan(op) => {
            let mut total = None;
            for ((out, &value), &counts) in out.iter_mut().zip(values).zip(mask) {
                match &mut total {
                    _ if counts == 0 => {}
                    Some(total) => elementwise::binary(op, std::slice::from_mut(total), &[value]),
                    None => total = Some(value),
                }
                *out = total.unwrap_or(value);
            }
        }
        Across::Order { is_float, is_descending } => {
            out.iter_mut().zip(0..).for_each(|(out, lane)| *out = lane);
            out.sort_by_key(|&lane| {
                let value = values[lane as usize];
                // A float's sign and magnitude, as an unsigned number in the same order.
                let flip = if is_float { (value as i32 >> 31) as u32 | 1 << 31 } else { 0 };
                let key = if is_descending { !(value ^ flip) } else { value ^ flip };
                if mask[lane as usize] != 0 { u64::from(key) } else { u64::MAX }
            });
        }
        Across::Occurrences => {
            for (lane, out) in out.iter_mut().enumerate() {
                *out = if mask[lane] != 0 { 1 + equals(lane, 0..lane) as u32 } else { 1 };
            }
        }
        Across::IsLast => {
            for (lane, out) in out.iter_mut().enumerate() {
                *out = if equals(lane, lane + 1..mask.len()) == 0 { mask[lane] } else { 0 };
            }
        }
    }
}
