//! The nearest TMEM references that keep a broken rule.

use super::{Access, TmemRef, TmemRefError as E};
use crate::config::Semantics;
use crate::config::nearest::{mending, sizes_near, varied};
use tilesim_isa::Target;
use tilesim_isa::number::{Dtype, Float};

pub(super) fn repairs(config: &TmemRef, target: Target, error: &E) -> Vec<TmemRef> {
    let changed = |change: fn(&mut TmemRef)| varied(config, [()], |c, ()| change(c));
    let packings = || varied(config, [true, false], |c, packed| c.packed = Some(packed));
    // An error in a declaration is the first reference's, unless that one is sound.
    let faulty_shapes = |shapes: fn(&[u64]) -> Vec<Vec<u64>>| match config.layout() {
        Ok(_) => other_shapes(config, shapes),
        Err(_) => own_shapes(config, shapes),
    };
    let groups = match error {
        E::Target { .. } => vec![],
        E::ElementWidth { .. } => vec![changed(|c| c.dtype = Dtype::Float(Float::F32))],
        E::PackingUnstated | E::UnpackedLoad { .. } => vec![packings()],
        E::Packing { .. } => {
            vec![faulty_shapes(with_near_columns), packings(), changed(|c| c.dtype = Dtype::Int(8))]
        }
        E::Batch { .. } => vec![own_shapes(config, with_legal_rows)],
        E::Rank { .. } | E::Rows { .. } => vec![faulty_shapes(with_legal_rows)],
        E::Size { .. } => {
            vec![faulty_shapes(with_near_columns), changed(|c| c.column_slice = None)]
        }
        E::PartialCell { .. } | E::FoldedColumns { .. } => {
            vec![faulty_shapes(with_near_columns)]
        }
        E::AliasCollective | E::MixedCollective => {
            vec![changed(|c| c.other_collective = c.collective)]
        }
        E::Capacity { .. } => vec![
            own_shapes(config, with_near_columns),
            other_shapes(config, with_near_columns),
            changed(|c| c.other_shape = None),
        ],
        E::TransposedView | E::TransposedLoad | E::ReshapedLoad { .. } => {
            vec![changed(|c| c.view = None)]
        }
        E::PlainLoad => vec![changed(|c| c.access = Some(Access::AsyncLoad))],
        E::PlainStore | E::PlainStoreInWarpgroup => vec![changed(|c| c.access = None)],
        E::AliasRows => vec![
            changed(|c| c.lowering_semantics = Semantics::Warpgroup),
            changed(|c| c.aliased = false),
        ],
        E::SliceOutside { .. }
        | E::SliceOverhangs { .. }
        | E::SliceLayout
        | E::SliceStart
        | E::PartialTile { .. }
        | E::LoadColumns { .. } => match config.column_slice {
            None => vec![own_shapes(config, with_near_columns)],
            Some([start, size]) => {
                let sizes = [size].into_iter().chain(sizes_near(size));
                vec![
                    varied(config, sizes, |c, size| c.column_slice = Some([start / 8 * 8, size])),
                    changed(|c| c.column_slice = None),
                ]
            }
        },
    };
    mending(groups, target, error)
}

fn own_shapes(config: &TmemRef, shapes: fn(&[u64]) -> Vec<Vec<u64>>) -> Vec<TmemRef> {
    varied(config, shapes(&config.shape), |c, shape| c.shape = shape)
}

fn other_shapes(config: &TmemRef, shapes: fn(&[u64]) -> Vec<Vec<u64>>) -> Vec<TmemRef> {
    let shapes = config.other_shape.as_deref().map(shapes).unwrap_or_default();
    varied(config, shapes, |c, shape| c.other_shape = Some(shape))
}

fn with_near_columns(shape: &[u64]) -> Vec<Vec<u64>> {
    let &[.., rows, columns] = shape else { return Vec::new() };
    sizes_near(columns).into_iter().map(|columns| vec![rows, columns]).collect()
}

fn with_legal_rows(shape: &[u64]) -> Vec<Vec<u64>> {
    let columns = shape.last().copied().unwrap_or(32);
    let rows = if matches!(shape, [.., ..96, _]) { [64, 128] } else { [128, 64] };
    rows.map(|rows| vec![rows, columns]).into()
}
