//! A SparseCore's indirect DMAs, which gather or scatter rows by a list of indices.

use rustc_hash::FxHashMap;
use tilesim_isa::tpu::{Binary, Compute};

use super::{Bus, compute, dma};
use crate::tpu::events::{Observer, Rows, Transfer};
use crate::tpu::memory::{Memory, View};
use crate::{Fault, Kind};

/// `rows` are those of `transfer`.
pub(in crate::tpu) fn start(
    bus: &mut Bus<impl Observer>,
    transfer: Transfer,
    rows: Rows,
) -> Result<(), Fault> {
    let Transfer { source, target, .. } = transfer;
    let (table, block, what) = match rows.scatters {
        true => (target, source, "a scatter's write"),
        false => (source, target, "a gather's read"),
    };
    let (all, moved, count) = (table.shape(), block.shape(), rows.indices.len());
    if moved.first() != Some(&(count as i64))
        || all.get(1..) != moved.get(1..)
        || source.element_bits != target.element_bits
    {
        let message =
            format!("a DMA between {count} rows of {all:?} elements and {moved:?} elements");
        return Err(Fault::new(Kind::IllegalInstruction, message));
    }
    let is_sound = |view: &View| bus.memory.check_bounds(view, None, what).is_ok();
    let are_sound = is_sound(table) && is_sound(block);
    for (position, &index) in (0..).zip(rows.indices) {
        let Some(index) = index.filter(|it| !are_sound || !(0..all[0]).contains(it)) else {
            continue;
        };
        bus.memory.check_bounds(&table.slice([(index, 1, 1)]), None, what).map_err(|fault| {
            fault.with_note(format!("index number {position} is {index}")).with_help(
                "clamp the indices, or skip the row with `plsc.Indices(…, ignored_value=…)`",
            )
        })?;
        bus.memory.check_bounds(&block.slice([(position, 1, 1)]), None, "a DMA's use")?;
    }
    if rows.scatters {
        check_repeats(&bus.memory, &transfer, rows)?;
    }
    dma::take_off(bus, &transfer)?;
    let mut result = Ok(());
    transfer.for_each_pair(|from, to| {
        if result.is_ok() {
            result = match rows.add {
                Some(op) => add(&mut bus.memory, op, from, to),
                None => bus.memory.copy(from, to),
            };
        }
    });
    result
}

fn add(memory: &mut Memory, op: Binary, from: &View, to: &View) -> Result<(), Fault> {
    let (mut sums, terms) = (memory.lanes(to)?, memory.lanes(from)?);
    compute::apply(&Compute::Binary(op), &mut sums, &[&terms], &mut Vec::new());
    memory.write(to, &sums, None)
}

/// No source says in what order the rows of a scatter land, nor that its own sums are atomic.
fn check_repeats(memory: &Memory, transfer: &Transfer, rows: Rows) -> Result<(), Fault> {
    let mut positions = FxHashMap::default();
    let row = |position| memory.lanes(&transfer.source.slice([(position, 1, 1)]));
    for (position, &index) in (0..).zip(rows.indices) {
        let Some((index, earlier)) =
            index.and_then(|it| Some((it, positions.insert(it, position)?)))
        else {
            continue;
        };
        if rows.add.is_some() {
            return Err(Fault::unsupported(format!(
                "an index that comes twice, here {index}, in one DMA with `add=True`"
            )));
        }
        if row(earlier)? != row(position)? {
            let name = memory.name(transfer.target);
            let message = format!("a scatter writes different values to row {index} of `{name}`");
            return Err(Fault::new(Kind::Race, message)
                .in_buffer(name, Some(vec![index]))
                .with_note(format!(
                    "indices number {earlier} and {position} are equal, and rows land in any order"
                ))
                .with_help("skip all but one of them, with `plsc.Indices(…, ignored_value=…)`"));
        }
    }
    Ok(())
}
