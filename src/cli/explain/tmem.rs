//! Which rows and columns of a matrix each lane of tensor memory holds.

use std::collections::BTreeMap;

use super::diagram::{Cell, Diagram};
use crate::config::tmem_ref::TmemLayout;

/// No layout splits a group of so many rows or lanes.
const GROUP: u64 = 16;
/// The lanes that one warp of a warpgroup can reach.
const LANES_PER_WARP: u64 = 32;

pub fn draw(name: &str, layout: TmemLayout) -> Diagram {
    let [height, width] = layout.shape();
    // By first lane: the first row, the columns of the matrix, and the last column of cells.
    let mut groups = BTreeMap::<u64, (u64, [u64; 2], u64)>::new();
    for row in (0..height).step_by(GROUP as usize) {
        for column in 0..width {
            let cell = layout.cell(row, column);
            let group = groups.entry(cell.lane).or_insert((row, [column; 2], 0));
            (group.1[1], group.2) = (column + 1, cell.column + 1);
        }
    }
    let heading = ["lanes", "warp", "TMEM columns", "elements"].map(|it| it.to_owned().into());
    let mut rows = vec![heading.to_vec()];
    for (lane, (row, [first, end], cells)) in groups {
        let text = format!("[{row}:{}, {first}:{end}]", row + GROUP);
        rows.push(vec![
            format!("{lane}:{}", lane + GROUP).into(),
            (lane / LANES_PER_WARP).to_string().into(),
            format!("0:{cells}").into(),
            Cell { text, colour: Some(u64::from(first > 0)) },
        ]);
    }
    let (columns, allocated) = (layout.columns(), layout.allocated_columns());
    let mut notes = vec![
        format!("Elements in each 32-bit cell: {}, low bits first.", layout.packing()),
        format!("It fills {columns} of the 512 columns, and counts as {allocated}."),
    ];
    if layout.cell(height - 1, width - 1).column + 1 < columns {
        notes.push("This is the first matrix. The others of the batch follow to its right.".into());
    }
    Diagram { title: format!("Tensor memory of {name}: {height} x {width}"), rows, notes }
}
