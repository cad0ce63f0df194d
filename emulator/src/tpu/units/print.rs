//! Words a `debug_print`. An array comes whole, in nested braces.

use tilesim_isa::tpu::{Notation, Printed};

pub(in crate::tpu) fn line(parts: &[Printed], tiles: &[Vec<u32>]) -> String {
    let part = |part: &Printed| match part {
        Printed::Text(text) => text.clone(),
        Printed::Value { slot, shape, notation } => array(&tiles[slot.0], shape, *notation),
    };
    parts.iter().map(part).chain(["\n".to_owned()]).collect()
}

fn array(lanes: &[u32], shape: &[usize], notation: Notation) -> String {
    let Some((size, inner)) = shape.split_first() else {
        return match notation {
            Notation::Signed => (lanes[0] as i32).to_string(),
            Notation::Unsigned => lanes[0].to_string(),
            Notation::Float => format!("{:?}", f32::from_bits(lanes[0])),
        };
    };
    let items = lanes.chunks(lanes.len() / size).map(|item| array(item, inner, notation));
    format!("{{{}}}", items.collect::<Vec<_>>().join(if inner.is_empty() { ", " } else { ",\n " }))
}
