//! `tcgen05` (9.7.16.7 to 9.7.16.12).

use tilesim_isa::feature::Feature;
use tilesim_isa::gpu::Space;
use tilesim_isa::gpu::alu::{AluOp, FloatOp, IntOp};
use tilesim_isa::gpu::barrier::Fence;
use tilesim_isa::gpu::tcgen05::{
    Collector, Kind, Lhs, Mma, Spread, Tcgen05Op, TmemCopy, TmemTransfer, TransferShape, Usage,
    Variant,
};
use tilesim_isa::gpu::{Op, Reg};
use tilesim_isa::number::Float;

use super::arithmetic::counted;
use super::operands::{elements, inside_brackets};
use super::{Lowered, Lowering, Modifiers, Refusal, invalid, operands_of, unknown_form};
use crate::ptx::Operand;

impl Lowering<'_, '_> {
    pub(super) fn tcgen05(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned", "b32", "b64"]);
        let has_group = m.has("cta_group::1") || m.has("cta_group::2");
        let (verb, paired) = (m.verb(), m.paired());
        // 9.7.16.7.1
        if has_group && *self.builder.is_paired.get_or_insert(paired) != paired {
            let (own, earlier) = (1 + u8::from(paired), 2 - u8::from(paired));
            return Err(Refusal::Assembler(format!(
                "all `tcgen05` instructions of a kernel must have one `.cta_group`, but this \
                 `tcgen05.{verb}` has `::{own}` and an earlier one has `::{earlier}`"
            )));
        }
        let op = match verb {
            "alloc" => {
                let exclusive = m.take("exclusive");
                let [result, columns] = operands_of(operands)?;
                Tcgen05Op::Alloc {
                    result: self.address(result, m.space())?,
                    columns: self.reg(columns, 32)?,
                    paired,
                    exclusive,
                }
            }
            "dealloc" => {
                let exclusive = m.take("exclusive");
                let [address, columns] = operands_of(operands)?;
                Tcgen05Op::Dealloc {
                    address: self.reg(address, 32)?,
                    columns: self.reg(columns, 32)?,
                    paired,
                    exclusive,
                }
            }
            "relinquish_alloc_permit" => Tcgen05Op::RelinquishAllocPermit { paired },
            "wait::ld" => Tcgen05Op::WaitLoads,
            "wait::st" => Tcgen05Op::WaitStores,
            "commit" => {
                m.take("mbarrier::arrive::one");
                // Only the low bits of a generic address count: Triton 3.6 passes a shared one.
                m.space();
                let space = Space::Shared;
                let multicast = m.take_any(&["multicast::cluster", "multicast::cluster::16b"]);
                let operands = counted(operands, 1 + usize::from(multicast.is_some()))?;
                let multicast = self.optional_reg(operands.get(1), 16)?;
                Tcgen05Op::Commit { mbarrier: self.address(&operands[0], space)?, multicast }
            }
            "cp" => {
                let [address, source] = operands_of(operands)?;
                let (rows, row_bytes) = m.require(&[
                    ("128x256b", (128, 32)),
                    ("128x128b", (128, 16)),
                    ("64x128b", (64, 16)),
                    ("32x128b", (32, 16)),
                    ("4x256b", (4, 32)),
                ])?;
                let spread = match rows {
                    128 => Spread::None,
                    4 => Spread::OneLane,
                    64 => m.require(&[
                        ("warpx2::01_23", Spread::Neighbours),
                        ("warpx2::02_13", Spread::Alternate),
                    ])?,
                    _ => m.require(&[("warpx4", Spread::All)])?,
                };
                let narrow_bits =
                    m.take("b8x16").then(|| m.require(&[("b4x16_p64", 4), ("b6x16_p32", 6)]));
                Tcgen05Op::Copy(TmemCopy {
                    narrow_bits: narrow_bits.transpose()?,
                    address: self.tmem_address(address)?,
                    source: self.descriptor(source)?,
                    row_bytes,
                    spread,
                    paired,
                })
            }
            "shift" => {
                m.require(&[("down", ())])?;
                let [address] = operands_of(operands)?;
                Tcgen05Op::Shift { address: self.tmem_address(address)?, paired }
            }
            "mma" => Tcgen05Op::Mma(self.tcgen05_mma(m, paired, operands)?),
            "ld" if m.take("red") => {
                let has = |&feature: &Feature| self.builder.chip.features.has(feature);
                let lacked =
                    [Feature::Tcgen05, Feature::TmemReduction].into_iter().find(|it| !has(it));
                return match lacked {
                    Some(feature) => Err(Refusal::Lacks(feature)),
                    None => self.reducing_load(m, operands),
                };
            }
            "ld" | "st" => return self.tmem_transfer(verb == "ld", m, operands),
            "fence::before_thread_sync" => return self.emit(Op::Fence(Fence::BeforeThreadSync)),
            "fence::after_thread_sync" => return self.emit(Op::Fence(Fence::AfterThreadSync)),
            _ => return unknown_form(),
        };
        self.emit(Op::Tcgen05(Box::new(op)))
    }

    fn tmem_transfer(&mut self, loads: bool, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let packed = m.take(if loads { "pack::16b" } else { "unpack::16b" });
        let Some(repetitions) = m.count('x') else { return unknown_form() };
        let mut shape = m.require(&[
            ("32x32b", TransferShape::L32x32b),
            ("16x64b", TransferShape::L16x64b),
            ("16x128b", TransferShape::L16x128b),
            ("16x256b", TransferShape::L16x256b),
            ("16x32bx2", TransferShape::L16x32bx2 { split: 0 }),
        ])?;
        let (data, address) = match (&mut shape, operands) {
            (TransferShape::L16x32bx2 { split }, [first, second, third]) => {
                let (data, address, columns) =
                    if loads { (first, second, third) } else { (third, first, second) };
                *split = self.small_immediate::<u16>(columns)?.into();
                (data, address)
            }
            (TransferShape::L16x32bx2 { .. }, _) => return invalid("expected 3 operands"),
            _ => {
                let [first, second] = operands_of(operands)?;
                if loads { (first, second) } else { (second, first) }
            }
        };
        let count = repetitions * shape.registers();
        if !count.is_power_of_two() || count > 128 {
            return invalid(
                "the number of registers for each thread must be a power of two, up to 128",
            );
        }
        let address = self.tmem_address(address)?;
        let transfer = |registers| TmemTransfer { registers, address, shape, packed };
        if loads {
            return self.produce_words(data, count, |registers| {
                Op::Tcgen05(Box::new(Tcgen05Op::Load(transfer(registers))))
            });
        }
        let registers = self.read_words(data, count)?;
        self.emit(Op::Tcgen05(Box::new(Tcgen05Op::Store(transfer(registers)))))
    }

    /// `tcgen05.ld.red` is a load, and then each thread's minimum or maximum of what it has got.
    fn reducing_load(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        let is_max = m.require(&[("min", false), ("max", true)])?;
        let (absolute, keeps_nan) = (m.take("abs"), m.take("NaN"));
        let [float, signed, unsigned] = match is_max {
            true => [
                AluOp::Float(FloatOp::Max { keeps_nan }, Float::F32),
                AluOp::Int(IntOp::MaxSigned, 32),
                AluOp::Int(IntOp::MaxUnsigned, 32),
            ],
            false => [
                AluOp::Float(FloatOp::Min { keeps_nan }, Float::F32),
                AluOp::Int(IntOp::MinSigned, 32),
                AluOp::Int(IntOp::MinUnsigned, 32),
            ],
        };
        let op = m.require(&[("f32", float), ("s32", signed), ("u32", unsigned)])?;
        let [data, result, rest @ ..] = operands else { return invalid("too few operands") };
        self.tmem_transfer(true, m, &[std::slice::from_ref(data), rest].concat())?;
        let mut reduced = None;
        for element in elements(data) {
            let mut value = self.read(element, 32)?;
            if absolute {
                value = self.builder.int_with(IntOp::And, value, i32::MAX as u64);
            }
            reduced = Some(reduced.map_or(value, |all| self.builder.alu(op, 32, &[all, value])));
        }
        reduced.map_or_else(unknown_form, |reduced| self.write(result, reduced))
    }

    fn tmem_address(&mut self, operand: &Operand) -> Lowered<Reg> {
        self.reg(inside_brackets(operand)?, 32)
    }

    fn tcgen05_mma(
        &mut self,
        m: &mut Modifiers,
        paired: bool,
        operands: &[Operand],
    ) -> Lowered<Mma> {
        let weight_stationary = m.take("ws");
        let variant = Variant { sparse: m.take("sp"), kind: kind(m)?, paired, weight_stationary };
        let collector = m.take_with(|part| collector(part, weight_stationary)).unwrap_or_default();
        let shifts_a = m.take("ashift");
        let [d, a, b, rest @ ..] = operands else { return invalid("too few operands") };
        let (metadata, rest) = match rest {
            [metadata, rest @ ..] if variant.sparse => (Some(self.tmem_address(metadata)?), rest),
            _ => (None, rest),
        };
        let [descriptor, rest @ ..] = rest else { return invalid("too few operands") };
        let (mut scales, mut disabled_lanes) = (None, Box::default());
        let rest = match rest {
            [a, b, rest @ ..] if variant.kind.is_scaled() => {
                scales = Some([self.tmem_address(a)?, self.tmem_address(b)?]);
                rest
            }
            _ if variant.kind.is_scaled() => return invalid("too few operands"),
            [mask @ Operand::Vector(_), rest @ ..] => {
                disabled_lanes = self.read_words(mask, 4 << u8::from(paired))?;
                rest
            }
            _ => rest,
        };
        let mut column_mask = None;
        let (accumulate, input_shift) = match rest {
            [accumulate] => (accumulate, 0),
            [accumulate, mask] if weight_stationary => {
                column_mask = Some(self.reg(mask, 64)?);
                (accumulate, 0)
            }
            [accumulate, shift] if matches!(variant.kind, Kind::F16 | Kind::Tf32) => {
                (accumulate, self.small_immediate(shift)?)
            }
            _ => return invalid("wrong number of operands"),
        };
        if input_shift > 15 {
            return invalid("`scale-input-d` must be from 0 to 15");
        }
        let is_in_tmem = matches!(a, Operand::Address(_));
        if shifts_a && !is_in_tmem {
            return invalid("`.ashift` needs A in tensor memory");
        }
        let descriptor = self.read(descriptor, 32)?;
        // Nobody has published how the chip rounds its sum of 96 products.
        if matches!(variant.kind, Kind::Mxf4Block16 | Kind::Mxf4Block32)
            && !variant.sparse
            && self.builder.chip.features.has(Feature::Tcgen05K96)
            && self.builder.known(descriptor).is_none_or(|bits| bits >> 31 != 0)
        {
            self.builder.mark_stand_in("tcgen05.mma where K = 96");
        }
        Ok(Mma {
            variant,
            d: self.tmem_address(d)?,
            a: if is_in_tmem {
                Lhs::Tmem(self.tmem_address(a)?)
            } else {
                Lhs::Shared(self.descriptor(a)?)
            },
            b: self.descriptor(b)?,
            instruction_descriptor: descriptor.reg,
            accumulate: self.reg(accumulate, 1)?,
            disabled_lanes,
            input_shift,
            metadata,
            scales,
            column_mask,
            shifts_a,
            collector,
        })
    }
}

/// Such as `collector::b2::fill`.
fn collector(modifier: &str, weight_stationary: bool) -> Option<Collector> {
    let (buffer, usage) = modifier.strip_prefix("collector::")?.split_once("::")?;
    let buffers: &[_] = if weight_stationary { &["b0", "b1", "b2", "b3"] } else { &["a"] };
    let usage = match usage {
        "fill" => Usage::Fill,
        "use" => Usage::Use,
        "lastuse" => Usage::LastUse,
        "discard" => Usage::Discard,
        _ => return None,
    };
    Some(Collector { buffer: buffers.iter().position(|&it| it == buffer)? as u8, usage })
}

fn kind(m: &mut Modifiers) -> Lowered<Kind> {
    let kind = m.require(&[
        ("kind::f16", Kind::F16),
        ("kind::tf32", Kind::Tf32),
        ("kind::f8f6f4", Kind::F8f6f4),
        ("kind::i8", Kind::I8),
        ("kind::mxf8f6f4", Kind::Mxf8f6f4),
        ("kind::mxf4", Kind::Mxf4Block32),
        ("kind::mxf4nvf4", Kind::Mxf4Block16),
    ])?;
    if !kind.is_scaled() {
        return Ok(kind);
    }
    m.take("block_scale");
    let in_32s = m.take_any(&[
        "block32",
        if kind == Kind::Mxf8f6f4 { "scale_vec::1X" } else { "scale_vec::2X" },
    ]);
    match (kind, in_32s) {
        (Kind::Mxf4Block16, Some(_)) => Ok(Kind::Mxf4Block32),
        (Kind::Mxf4Block16, None) => m.require(&[("block16", kind), ("scale_vec::4X", kind)]),
        _ => Ok(kind),
    }
}
