//! The host function, which builds tensor maps and launches the kernel.
//!
//! Buffers have fixed addresses, so all of it folds to constants while it is being lowered.

use tilesim_isa::gpu::Swizzle;
use tilesim_isa::gpu::address::PARAMETERS;
use tilesim_isa::gpu::tma::{Im2col, MAX_RANK, TensorMap, TensorMapError, TmaType};

use super::peers::mappable;
use super::{Lowered, Lowering, Refusal, Scalar, attribute, exactly, invalid, unsupported};
use crate::Launch;
use crate::mlir::{Attribute, Operation};

/// Host addresses lie where a kernel finds nothing.
const STACK_START: u64 = 1 << 16;
const MAX_STACK_BYTES: u64 = 1 << 24;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Stage {
    #[default]
    BeforeLaunch,
    Kernel,
    AfterLaunch,
}

#[derive(Default)]
pub(super) struct Host {
    pub stage: Stage,
    stack: Vec<u8>,
    /// What the launch passes to the kernel by value.
    pub parameters: Vec<u8>,
}

impl Host {
    pub fn allocate(&mut self, bytes: u64) -> Lowered<u64> {
        let start = self.stack.len().next_multiple_of(TensorMap::ALIGNMENT as usize) as u64;
        if start.saturating_add(bytes) > MAX_STACK_BYTES {
            return unsupported(format!(
                "a host function with more than {MAX_STACK_BYTES} bytes of stack"
            ));
        }
        self.stack.resize((start + bytes) as usize, 0);
        Ok(STACK_START + start)
    }

    pub fn allocate_with(&mut self, contents: &[u8]) -> Lowered<u64> {
        let address = self.allocate(contents.len() as u64)?;
        self.bytes(address, contents.len())?.copy_from_slice(contents);
        Ok(address)
    }

    pub fn bytes(&mut self, address: u64, count: usize) -> Lowered<&mut [u8]> {
        let from = usize::try_from(address.wrapping_sub(STACK_START))
            .ok()
            .and_then(|start| self.stack.get_mut(start..));
        from.and_then(|bytes| bytes.get_mut(..count))
            .map_or_else(|| unsupported("host code that reads or writes device memory"), Ok)
    }

    /// A list of `rank` sizes or strides, reversed to put the innermost dimension first.
    fn dimensions(&mut self, address: u64, rank: usize) -> Lowered<[u64; MAX_RANK]> {
        let mut values = [1; MAX_RANK];
        for (value, bytes) in
            values.iter_mut().zip(self.bytes(address, 8 * rank)?.as_chunks().0.iter().rev())
        {
            *value = u64::from_le_bytes(*bytes);
        }
        Ok(values)
    }
}

impl<'m, 't> Lowering<'m, 't> {
    /// Its arguments are a stream and a table of the buffers.
    pub(super) fn host_function(&mut self, launch: &Launch) -> Lowered {
        let mut bodies = self.module.functions().flat_map(|function| &function.regions);
        let Some(body) = bodies.find(|body| !body.operations.is_empty()) else {
            return invalid("there is no host function");
        };
        let table = self.argument_table(launch)?;
        let arguments = [0, table].map(|address| self.builder.constant(address, 64));
        self.bind(&body.arguments, &arguments)?;
        self.region(body)?;
        if self.host.stage == Stage::AfterLaunch {
            Ok(())
        } else {
            invalid("the host function launches no kernel")
        }
    }

    pub(super) fn host_value(&self, value: Scalar) -> Lowered<u64> {
        self.builder.known(value).map_or_else(
            || unsupported("host code whose values are not known before the launch"),
            Ok,
        )
    }

    /// Copies a host array into the kernel's parameters, and returns its address there.
    pub(super) fn pass_by_value(&mut self, bytes: &[Scalar]) -> Option<Vec<Scalar>> {
        let known = bytes.iter().map(|&byte| {
            self.builder.known(byte).filter(|_| byte.bits == 8).map(|byte| byte as u8)
        });
        let bytes: Vec<u8> = known.collect::<Option<_>>()?;
        let start = self.host.parameters.len().next_multiple_of(TensorMap::BYTES);
        self.host.parameters.resize(start, 0);
        self.host.parameters.extend(bytes);
        Some(vec![self.builder.constant(PARAMETERS + start as u64, 64)])
    }

    pub(super) fn host_call(&mut self, op: &Operation) -> Lowered<Vec<Scalar>> {
        let callee = attribute(op, "callee", Attribute::string)?;
        let im2col = callee == "mosaic_gpu_init_tma_im2col_desc";
        if !(im2col || callee == "mosaic_gpu_init_tma_desc")
            || self.host.stage != Stage::BeforeLaunch
        {
            return unsupported(format!("calls of `{callee}`"));
        }
        let arguments: Vec<u64> = self
            .scalars(&op.operands)?
            .into_iter()
            .map(|value| self.host_value(value))
            .collect::<Lowered<_>>()?;
        let map = if im2col {
            let [_, description @ ..] = *exactly::<12, _>(&arguments, "arguments")?;
            self.im2col_map(description)?
        } else {
            let [_, tensor @ .., box_sizes] = *exactly::<8, _>(&arguments, "arguments")?;
            let (mut map, per_element) = self.tensor(tensor)?;
            map.box_sizes = self.host.dimensions(box_sizes, map.rank)?;
            map.box_sizes[0] /= per_element;
            map
        };
        let encoded = map.encode(self.builder.chip.features).map_err(Refusal::TensorMap)?;
        self.host.bytes(arguments[0], TensorMap::BYTES)?.copy_from_slice(&encoded);
        Ok(Vec::new())
    }

    /// The corners and the window's strides are 32-bit, one per spatial dimension, outermost first.
    fn im2col_map(&mut self, description: [u64; 11]) -> Lowered<TensorMap> {
        let [tensor @ .., lower, upper, channels, pixels, window_strides] = description;
        let (mut map, _) = self.tensor(tensor)?;
        let mut lists = [[0; MAX_RANK - 2]; 3];
        for (list, address) in lists.iter_mut().zip([lower, upper, window_strides]) {
            let words = self.host.bytes(address, 4 * map.rank.saturating_sub(2))?.as_chunks().0;
            for (value, word) in list.iter_mut().zip(words.iter().rev()) {
                *value = i16::try_from(i32::from_le_bytes(*word))
                    .or_else(|_| invalid("an im2col map's corners and strides must fit 16 bits"))?;
            }
        }
        let [lower, upper, window_strides] = lists;
        for d in 1..map.rank - 1 {
            map.element_strides[d] = window_strides[d - 1] as u64;
        }
        map.box_sizes[0] = channels;
        Ok(TensorMap { im2col: Some(Im2col { pixels, lower, upper, is_wide: false }), ..map })
    }

    /// What Mosaic's runtime hands to the driver, less the box. It moves types narrower than a byte
    /// as bytes; the second result is how many of the array's elements make one of the map's.
    fn tensor(&mut self, description: [u64; 6]) -> Lowered<(TensorMap, u64)> {
        let [address, type_code, rank, sizes, strides, swizzle] = description;
        let (dtype, per_element) = match type_code {
            0 => (TmaType::U8, 2),
            1 => (TmaType::U8, 1),
            2 => (TmaType::U16, 1),
            3 => (TmaType::U32, 1),
            4 => (TmaType::U64, 1),
            5 => (TmaType::F16, 1),
            6 => (TmaType::F32, 1),
            7 => (TmaType::Bf16, 1),
            8 => (TmaType::U8, 4),
            9 => (TmaType::S32, 1),
            10 => (TmaType::S64, 1),
            _ => return unsupported(format!("Mosaic's TMA element type number {type_code}")),
        };
        let rank = rank as usize;
        if !(1..=MAX_RANK).contains(&rank) {
            return Err(Refusal::TensorMap(TensorMapError::Rank(rank)));
        }
        let Some(swizzle) = Swizzle::from_span(swizzle).map(Into::into) else {
            return invalid(format!("there is no swizzle of {swizzle} bytes"));
        };
        let [mut sizes, strides] =
            [self.host.dimensions(sizes, rank)?, self.host.dimensions(strides, rank)?];
        if strides[0] != 1 {
            return invalid(format!(
                "a tensor map's innermost stride must be 1, but it is {}",
                strides[0]
            ));
        }
        sizes[0] /= per_element;
        let strides = strides.map(|stride| (stride / per_element).saturating_mul(dtype.bits() / 8));
        Ok((
            TensorMap { sizes, strides, swizzle, ..TensorMap::new(dtype, rank, mappable(address)) },
            per_element,
        ))
    }
}
