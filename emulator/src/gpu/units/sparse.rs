//! What `mma.sp` and sparse `wgmma` share. A row of A picks its partners from B, and the step is then
//! a dense one.

use tilesim_isa::gpu::sparsity::Sparsity;
use tilesim_isa::gpu::wgmma::ROWS_PER_WARP;
use tilesim_isa::mma::DEPTH_BYTES;

use crate::Fault;
use crate::gpu::events::Observer;
use crate::gpu::machine::{Issue, illegal};

/// Indices that suit every type.
const FIRST_TWO: u64 = 0b0100;

/// The indices of each of the warp's `rows` of A.
pub fn read_indices(
    sparsity: Sparsity,
    rows: &[[u8; DEPTH_BYTES]],
    warp: &Issue,
    observer: &impl Observer,
) -> Result<[u64; ROWS_PER_WARP], Fault> {
    let (selector, selectors) = (sparsity.selector, sparsity.selectors());
    if usize::from(selector) >= selectors {
        return Err(illegal(format!(
            "the sparsity selector is {selector}, but this shape defines only those below {selectors}"
        )));
    }
    let (words, mut all) = (warp.registers.words(sparsity.metadata), [0; ROWS_PER_WARP]);
    for (row, (indices, kept)) in all.iter_mut().zip(rows).enumerate() {
        *indices = sparsity.fields(row).rfold(0, |higher, (lane, bytes)| {
            let field = &words[lane].to_le_bytes()[bytes];
            field.iter().rfold(higher, |higher, &byte| (higher << 8) | u64::from(byte))
        });
        for (at, kept) in kept[..sparsity.kept_bytes].chunks(sparsity.group_bytes()).enumerate() {
            let group = (*indices >> (4 * at)) as u8 & 0xf;
            if sparsity.is_meaningful(group) {
                continue;
            }
            // Beyond the edge of a matrix, kernels fill both A and its metadata with zeros.
            let is_harmless = kept.iter().all(|&byte| byte == 0)
                || sparsity.fields(row).any(|(lane, _)| {
                    observer.knows_undefined_register(warp.actor, sparsity.metadata, lane)
                });
            if !is_harmless {
                return Err(illegal(format!(
                    "the warp's row {row} has the sparsity metadata {group:#06b}, whose meaning is undefined"
                ))
                .with_help(match (sparsity.element_bytes, sparsity.is_ordered) {
                    (4, _) => "give each tf32 element the index 0b0100 or 0b1110",
                    (_, true) => "give each group two different indices, the lower one first",
                    (_, false) => "give each group two different indices",
                }));
            }
            *indices ^= (u64::from(group) ^ FIRST_TWO) << (4 * at);
        }
    }
    Ok(all)
}
