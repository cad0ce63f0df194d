//! A buffer as a picture of bounded size.

use serde::Serialize;
use tilesim_emulator::probe::Buffer;

use crate::Site;

const MAX_SIDE: u64 = 128;

/// Leading dimensions are stacked into rows. Each cell shows the gravest of its elements.
#[derive(Serialize)]
pub(super) struct HeatMap {
    columns: u64,
    /// The rows and columns of elements in a cell.
    cell: [u64; 2],
    /// A letter for each cell: `.` a number, `i` infinite, `n` NaN, `u` undefined.
    states: String,
    values: Vec<f32>,
    writers: Vec<Option<usize>>,
    undefined: u64,
    not_finite: u64,
}

impl HeatMap {
    /// `number` gives each line its place in the page's table.
    pub fn of(buffer: &Buffer, mut number: impl FnMut(&Site) -> usize) -> HeatMap {
        let width = buffer.shape().last().copied().unwrap_or(1).max(1);
        let height = buffer.shape().iter().product::<u64>() / width;
        let cell = [height, width].map(|size| size.div_ceil(MAX_SIDE).max(1));
        let (rows, columns) = (height.div_ceil(cell[0]), width.div_ceil(cell[1]));
        let mut gravest = vec![((0, -1.0), 0.0, None); (rows * columns) as usize];
        let (mut undefined, mut not_finite) = (0, 0);
        for (at, element) in (0..).zip(buffer.elements()) {
            let value = buffer.dtype().decode(element.bits);
            undefined += u64::from(!element.is_defined);
            not_finite += u64::from(element.is_defined && !value.is_finite());
            let gravity = match value {
                _ if !element.is_defined => (3, 0.0),
                _ if value.is_nan() => (2, 0.0),
                _ => (usize::from(value.is_infinite()), value.abs()),
            };
            let kept =
                &mut gravest[(at / width / cell[0] * columns + at % width / cell[1]) as usize];
            if gravity > kept.0 {
                *kept = (gravity, value, element.writer);
            }
        }
        let finite = |value: f64| {
            if value.is_nan() { 0.0 } else { (value as f32).clamp(f32::MIN, f32::MAX) }
        };
        HeatMap {
            columns,
            cell,
            states: gravest.iter().map(|cell| ['.', 'i', 'n', 'u'][cell.0.0]).collect(),
            values: gravest.iter().map(|cell| finite(cell.1)).collect(),
            writers: gravest.iter().map(|cell| cell.2.map(&mut number)).collect(),
            undefined,
            not_finite,
        }
    }
}
