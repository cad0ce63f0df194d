//! Applies an operation's own formula to each lane.

use multiversion::multiversion;
use tilesim_isa::gpu::alu::{AluOp, Conversion, IntOp, Number, Routine};
use tilesim_isa::gpu::{LANES, Reg};
use tilesim_isa::number::{Float, Overflow, Rounding};

use crate::gpu::machine::{Lanes, Registers, WriteMask, members};

/// Each listed operation gets a loop of its own, in which it is a constant, so that the compiler
/// can vectorise its formula. Any other goes lane by lane, through those that are active.
macro_rules! each_lane {
    ($op:ident, $lanes:ident, $a:ident, $b:ident, $c:ident, [$(($($hot:tt)*)),* $(,)?]) => {{
        let mut result = [0; LANES];
        match *$op {
            $($($hot)* => for lane in 0..LANES {
                result[lane] = ($($hot)*).eval($a[lane].into(), $b[lane].into(), $c[lane].into()) as _;
            })*
            _ => for lane in members($lanes) {
                result[lane] = eval_once($op, $a[lane].into(), $b[lane].into(), $c[lane].into()) as _;
            },
        }
        result
    }};
}

#[inline(never)]
pub fn execute(op: &AluOp, dst: Reg, src: [Reg; 3], registers: &mut Registers, mask: WriteMask) {
    let ([a, b, c], lanes) = (src, mask.lanes);
    if src.iter().all(|&reg| registers.is_uniform_in(reg, lanes)) || lanes.is_power_of_two() {
        let [a, b, c] = src.map(|reg| registers.get(reg, lanes.trailing_zeros() as usize));
        registers.fill(dst, mask, eval_once(op, a, b, c));
    } else if !(dst.is_wide() | a.is_wide() | b.is_wide() | c.is_wide()) {
        let [a, b, c] = [registers.words(a), registers.words(b), registers.words(c)];
        let result = special_function(op, a).unwrap_or_else(|| narrow(op, lanes, a, b, c));
        registers.set_words(dst, mask, &result);
    } else {
        wide(op, dst, src, registers, mask);
    }
}

#[inline(never)]
fn eval_once(op: &AluOp, a: u64, b: u64, c: u64) -> u64 {
    op.eval(a, b, c)
}

const fn conversion(from: Float, to: Float, overflow: Overflow) -> AluOp {
    let (from, to) = (Number::Float(from), Number::Float(to));
    AluOp::Convert(Conversion { from, to, rounding: Rounding::NearestEven, overflow })
}

const TO_E4M3: AluOp = conversion(Float::F32, Float::E4m3, Overflow::Saturate);
const TO_E5M2: AluOp = conversion(Float::F32, Float::E5m2, Overflow::Saturate);
const FROM_E4M3: AluOp = conversion(Float::E4m3, Float::F16, Overflow::Ieee);
const FROM_E5M2: AluOp = conversion(Float::E5m2, Float::F16, Overflow::Ieee);
const TO_F64: AluOp = conversion(Float::F32, Float::F64, Overflow::Ieee);
const FROM_F64: AluOp = conversion(Float::F64, Float::F32, Overflow::Ieee);

#[multiversion(targets("x86_64+avx2+fma"))]
fn special_function(op: &AluOp, a: &Lanes) -> Option<Lanes> {
    op.eval_special(a)
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn narrow(op: &AluOp, lanes: u32, a: &Lanes, b: &Lanes, c: &Lanes) -> Lanes {
    use AluOp::Int;
    each_lane!(
        op,
        lanes,
        a,
        b,
        c,
        [
            (Int(IntOp::DivSigned, 32)),
            (Int(IntOp::DivUnsigned, 32)),
            (Int(IntOp::RemSigned, 32)),
            (Int(IntOp::RemUnsigned, 32)),
            (Int(IntOp::PopCount, 32)),
            (Int(IntOp::LeadingZeros, 32)),
            (AluOp::Routine(Routine::Log)),
            (TO_E4M3),
            (TO_E5M2),
            (FROM_E4M3),
            (FROM_E5M2),
        ]
    )
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn wide(op: &AluOp, dst: Reg, [a, b, c]: [Reg; 3], registers: &mut Registers, mask: WriteMask) {
    use AluOp::Int;
    let (lanes, a, b, c) = (mask.lanes, registers.wide(a), registers.wide(b), registers.wide(c));
    let result = each_lane!(
        op,
        lanes,
        a,
        b,
        c,
        [
            (Int(IntOp::MulHighUnsigned, 64)),
            (AluOp::FloatCompare(relations, Float::F64)),
            (TO_F64),
            (FROM_F64),
        ]
    );
    registers.set_wide(dst, mask, &result);
}
