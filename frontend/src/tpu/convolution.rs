//! `tpu.conv`, as a gather of every window and a matmul for each group of features.

use tilesim_isa::tpu::{Compute, Dimension, Matmul, Slot};

use super::Lowered;
use super::builder::{Builder, Tile};
use super::shape::naturals;
use super::types::TileType;
use crate::mlir::{Attribute, Operation};

/// The gather's indices are a constant of this many lanes at most.
const MAX_GATHERED: usize = 1 << 24;

/// One spatial axis.
struct Axis {
    input: usize,
    window: usize,
    output: usize,
    stride: i64,
    padding: i64,
    input_dilation: i64,
    window_dilation: i64,
    is_reversed: bool,
}

impl Axis {
    /// The input element under one of a window's, unless that lies over padding or a hole.
    fn source(&self, output: usize, window: usize) -> Option<usize> {
        let window = if self.is_reversed { self.window - 1 - window } else { window };
        let dilated =
            output as i64 * self.stride + window as i64 * self.window_dilation - self.padding;
        let index = usize::try_from(dilated / self.input_dilation).ok()?;
        (dilated % self.input_dilation == 0 && index < self.input).then_some(index)
    }
}

/// For the input, the kernel and the output: their two other axes, and then the spatial ones.
fn axis_orders(attribute: &Attribute) -> Option<[Vec<usize>; 3]> {
    let Attribute::Dialect { body, .. } = attribute else { return None };
    let numbers = body.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let numbers: Vec<usize> = numbers.map(|digits| digits.parse().ok()).collect::<Option<_>>()?;
    let orders = numbers.chunks((numbers.len() / 3).max(2)).map(<[usize]>::to_vec);
    orders
        .collect::<Vec<_>>()
        .try_into()
        .ok()
        .filter(|_| numbers.len().is_multiple_of(3) && numbers.len() >= 6)
}

impl Builder<'_, '_> {
    pub fn convolve(&mut self, op: &Operation) -> Lowered<Slot> {
        let [input, kernel, accumulator] = self.operands(op)?;
        let count = |name| op.attribute(name).map_or(Ok(1), |_| self.natural(op, name));
        let (groups, batch_groups) = (count("feature_group_count")?, count("batch_group_count")?);
        self.require(op, groups.min(batch_groups) == 1)?;
        let groups = groups.max(batch_groups) as usize;
        let [input_order, kernel_order, output_order] =
            self.attribute(op, "dimension_numbers", axis_orders)?;
        let input = self.permuted(op, &input, &input_order)?;
        let input = self.batches_as_features(op, input, batch_groups as usize)?;
        // The kernel's output features come first, and a row of it is one window of one group.
        let kernel_order = [&[kernel_order[1], kernel_order[0]], &kernel_order[2..]].concat();
        let kernel = self.permuted(op, &kernel, &kernel_order)?;
        let output = self.permuted(op, &accumulator, &output_order)?.ty;
        let (batch, features, depth) = (input.ty.shape[0], kernel.ty.shape[0], kernel.ty.shape[1]);
        self.require(
            op,
            groups > 0
                && features % groups == 0
                && input.ty.shape[1] == groups.saturating_mul(depth),
        )?;
        self.require(op, output.shape[..2] == [batch, features])?;

        let axes = self.spatial_axes(op, [&input.ty, &kernel.ty, &output])?;
        let (m, k) = (output.lanes() / features, kernel.ty.lanes() / features);
        if m.saturating_mul(k).saturating_mul(groups) > MAX_GATHERED {
            return Err(
                self.unsupported(format!("a convolution that reads over {MAX_GATHERED} elements"))
            );
        }
        let windows = self.windows(&input, &axes);
        let integer = !output.element.is_float();
        self.require(
            op,
            !(integer && (input.ty.element.is_float() || kernel.ty.element.is_float())),
        )?;
        // As kernel times windows, the product has the features first.
        let matmul = Matmul { m: features / groups, k, n: m, rhs_transposed: false, integer };
        let operands = [(kernel.slot, kernel.ty.element), (windows, input.ty.element)];
        let slot = self.product(op, matmul, operands, output.lanes())?;

        let shape = [&[features, batch], &output.shape[2..]].concat();
        let place = |axis| match output_order.iter().position(|&own| own == axis) {
            Some(at @ (0 | 1)) => 1 - at,
            at => at.unwrap_or_default(),
        };
        let order: Vec<_> = (0..shape.len()).map(place).collect();
        let product =
            self.transpose(op, &Tile { slot, ty: TileType { shape, ..output } }, &order)?;
        Ok(self.add(output.element, product, accumulator.slot))
    }

    /// Each group of batches meets its own output features, as a group of input features does.
    fn batches_as_features(&mut self, op: &Operation, input: Tile, groups: usize) -> Lowered<Tile> {
        let Tile { slot, mut ty } = input;
        self.require(op, ty.shape[0].is_multiple_of(groups))?;
        let shape = vec![groups, ty.shape[0] / groups, ty.dimension(0).stride];
        let split = Tile { slot, ty: TileType { shape, element: ty.element } };
        ty.shape[0] /= groups;
        ty.shape[1] *= groups;
        Ok(Tile { slot: self.transpose(op, &split, &[1, 0, 2])?, ty })
    }

    fn permuted(&mut self, op: &Operation, tile: &Tile, order: &[usize]) -> Lowered<Tile> {
        let slot = self.transpose(op, tile, order)?;
        let shape = order.iter().map(|&axis| tile.ty.shape[axis]).collect();
        Ok(Tile { slot, ty: TileType { shape, element: tile.ty.element } })
    }

    fn spatial_axes(
        &self,
        op: &Operation,
        [input, kernel, output]: [&TileType; 3],
    ) -> Lowered<Vec<Axis>> {
        let count = input.shape.len() - 2;
        let steps = |name| {
            let is_step = |step: &usize| (1..1 << 20).contains(step);
            self.attribute(op, name, |list| {
                naturals(list).filter(|list| list.len() == count && list.iter().all(is_step))
            })
        };
        let [strides, input_dilations, window_dilations] =
            ["window_strides", "lhs_dilation", "rhs_dilation"].map(steps);
        let (strides, input_dilations, window_dilations) =
            (strides?, input_dilations?, window_dilations?);
        let padding = self.attribute(op, "padding", Attribute::integers)?;
        let reversals = self.attribute(op, "window_reversal", Attribute::list)?;
        self.require(op, padding.len() == 2 * count && reversals.len() == count)?;
        self.require(op, padding.iter().all(|&padding| i32::try_from(padding).is_ok()))?;
        let axis = |at: usize| Axis {
            input: input.shape[2 + at],
            window: kernel.shape[2 + at],
            output: output.shape[2 + at],
            stride: strides[at] as i64,
            padding: padding[2 * at],
            input_dilation: input_dilations[at] as i64,
            window_dilation: window_dilations[at] as i64,
            is_reversed: reversals[at].is_set(),
        };
        Ok((0..count).map(axis).collect())
    }

    /// A row for each feature and each place in a window, with a column for each batch and each
    /// place in the output.
    fn windows(&mut self, input: &Tile, axes: &[Axis]) -> Slot {
        let (batch, features, zero) = (input.ty.shape[0], input.ty.shape[1], input.ty.lanes());
        let area = zero / batch / features;
        let (window, output): (usize, usize) = (
            axes.iter().map(|axis| axis.window).product(),
            axes.iter().map(|axis| axis.output).product(),
        );
        let within_area = |mut window: usize, mut output: usize| {
            let (mut offset, mut stride) = (0, 1);
            for axis in axes.iter().rev() {
                offset += stride * axis.source(output % axis.output, window % axis.window)?;
                (window, output, stride) =
                    (window / axis.window, output / axis.output, stride * axis.input);
            }
            Some(offset)
        };
        let index = |lane: usize| {
            let (row, column) = (lane / (batch * output), lane % (batch * output));
            let start = (column / output * features + row / window) * area;
            within_area(row % window, column % output).map_or(zero, |offset| start + offset) as u32
        };
        let picks = features * window * batch * output;
        let indices = self.compute(Compute::Constant((0..picks).map(index).collect()), &[], picks);
        let padding = self.compute(Compute::Splat(0), &[], 1);
        let source =
            self.compute(Compute::Concatenate { outer: 1 }, &[input.slot, padding], zero + 1);
        let axis = Dimension { size: zero + 1, stride: 1 };
        self.compute(Compute::Gather { axis, picks }, &[source, indices], picks)
    }
}
