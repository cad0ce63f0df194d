//! `debug_print`.

use tilesim_isa::tpu::{Compute, Manner, Notation, Op, Place, Printed};

use super::Lowered;
use super::builder::{Builder, Tile};
use super::types::{Element, TileType};
use crate::mlir::{Attribute, Operation};

impl Builder<'_, '_> {
    /// Lowers `op` if it belongs to this family.
    pub fn print(&mut self, op: &Operation) -> Lowered<bool> {
        let values = match op.name {
            "tpu.log" => self.tiles(&op.operands)?,
            "tpu.log_buffer" => vec![self.whole_buffer(op)?],
            _ => return Ok(false),
        };
        let tag = self.attribute(op, "tag", Attribute::string)?;
        let mut parts = Vec::new();
        if op.attribute("formatted").is_some_and(Attribute::is_set) {
            let mut pieces = tag.split('$');
            parts.extend(pieces.next().map(|text| Printed::Text(text.to_owned())));
            for piece in pieces {
                let (value, rest) = match placeholder(piece, &values) {
                    Some((tile, is_unsigned, rest)) => (self.printed(tile, is_unsigned), rest),
                    None => (Printed::Text("$".to_owned()), piece),
                };
                parts.extend([value, Printed::Text(rest.to_owned())]);
            }
        } else {
            let mut separator = if tag.is_empty() || tag.ends_with(' ') { "" } else { " " };
            parts.push(Printed::Text(tag));
            for tile in &values {
                parts.extend([Printed::Text(separator.to_owned()), self.printed(tile, false)]);
                separator = ", ";
            }
        }
        self.emit(Op::Print(parts));
        Ok(true)
    }

    fn printed(&mut self, Tile { slot, ty }: &Tile, is_unsigned: bool) -> Printed {
        let (slot, notation) = match ty.element {
            Element::Float(_) => (*slot, Notation::Float),
            element if is_unsigned || element == Element::BOOL => {
                (self.unary(element.unsigned(), *slot), Notation::Unsigned)
            }
            Element::Int(_) => (*slot, Notation::Signed),
        };
        Printed::Value { slot, shape: ty.shape.clone(), notation }
    }

    fn whole_buffer(&mut self, op: &Operation) -> Lowered<Tile> {
        let [buffer] = op.operands[..] else { return Err(self.malformed(op)) };
        let (reference, ty) = self.reference(buffer)?;
        let (Some(shape), Some(element)) = (ty.static_shape(), ty.element) else {
            return Err(self.malformed(op));
        };
        self.require(op, !shape.contains(&0))?;
        let ty = TileType { shape: shape.iter().map(|&size| size as usize).collect(), element };
        let place = Place {
            reference,
            starts: vec![self.compute(Compute::Splat(0), &[], 1); shape.len()],
            sizes: shape.iter().map(|&size| size as i64).collect(),
            steps: vec![1; shape.len()],
            manner: Manner::Plain,
        };
        Ok(Tile { slot: self.load(place, &ty), ty })
    }
}

/// Reads the `s0`, `u1` or `f2` after a `$`: the value, whether it is unsigned, and the text after.
fn placeholder<'p, 'v>(piece: &'p str, values: &'v [Tile]) -> Option<(&'v Tile, bool, &'p str)> {
    let number = piece.strip_prefix(['s', 'u', 'f'])?;
    // The text that follows may start with a digit of its own.
    let digits = number.bytes().take_while(u8::is_ascii_digit).count();
    (1..=digits).rev().find_map(|length| {
        let (index, rest) = number.split_at(length);
        let tile = values.get(index.parse::<usize>().ok()?)?;
        (length == 1 || !index.starts_with('0')).then_some((tile, piece.starts_with('u'), rest))
    })
}
