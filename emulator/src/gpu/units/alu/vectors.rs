//! Turns a formula on vectors of 16 lanes into an action on registers.

use fearless_simd::{prelude::*, u32x16};
use tilesim_isa::gpu::Reg;
use tilesim_isa::gpu::alu::AluOp;

use super::{Action, formulas};
use crate::gpu::machine::registers::{blend, half};
use crate::gpu::machine::{Registers, WriteMask};

/// The action that applies a formula, by the method `narrow` or `wide` of some [`Operands`].
macro_rules! vectors {
    ($operands:ident.$width:ident(|$($name:ident),*| $result:expr)) => {
        $operands.$width(#[inline(always)] move |[$($name),*]| $result.into())
    };
}
pub(super) use vectors;

/// Values of 64 bits, in the two words that registers hold them in.
#[derive(Clone, Copy)]
pub struct Wide<S: Simd> {
    pub low: u32x16<S>,
    pub high: u32x16<S>,
}

#[derive(Clone, Copy)]
pub struct Operands<S> {
    pub simd: S,
    pub op: AluOp,
    pub dst: Reg,
    pub src: [Reg; 3],
}

impl<S: Simd> Operands<S> {
    /// `formula` takes the first `N` sources. Where it gives nothing, the operation's own steps in.
    pub fn narrow<const N: usize>(
        self,
        formula: impl Fn([u32x16<S>; N]) -> Option<u32x16<S>> + Send + Sync + 'static,
    ) -> Action {
        self.action::<N>(
            #[inline(always)]
            move |registers, mask, alike| {
                let mut sources = [[u32x16::splat(self.simd, 0); N]; 2];
                for (at, &source) in self.src[..N].iter().enumerate() {
                    let words = registers.words(source);
                    sources[0][at] = half(self.simd, words, 0);
                    sources[1][at] = half(self.simd, words, 1);
                }
                let result = [formula(sources[0])?, formula(sources[1])?];
                blend(self.simd, registers.words_mut(self.dst, false, alike), mask, result);
                Some(())
            },
        )
    }

    /// Likewise.
    pub fn wide<const N: usize>(
        self,
        formula: impl Fn([Wide<S>; N]) -> Option<Wide<S>> + Send + Sync + 'static,
    ) -> Action {
        self.action::<N>(
            #[inline(always)]
            move |registers, mask, alike| {
                let Operands { simd, dst, src, .. } = self;
                let zero = u32x16::splat(simd, 0);
                let mut sources = [[Wide { low: zero, high: zero }; N]; 2];
                for at in 0..N {
                    let (low, high) = (registers.words(src[at]), registers.upper_words(src[at]));
                    sources[0][at] = Wide { low: half(simd, low, 0), high: half(simd, high, 0) };
                    sources[1][at] = Wide { low: half(simd, low, 1), high: half(simd, high, 1) };
                }
                let (first, second) = (formula(sources[0])?, formula(sources[1])?);
                blend(simd, registers.words_mut(dst, false, alike), mask, [first.low, second.low]);
                if dst.is_wide() {
                    let high = registers.words_mut(dst, true, alike);
                    blend(simd, high, mask, [first.high, second.high]);
                }
                Some(())
            },
        )
    }

    /// `write` also gets the lanes that will be known to hold one value.
    fn action<const N: usize>(
        self,
        write: impl Fn(&mut Registers, WriteMask, u32) -> Option<()> + Send + Sync + 'static,
    ) -> Action {
        let state = (self, write);
        Box::new(move |registers, mask| {
            let state = &state;
            state.0.simd.vectorize(
                #[inline(always)]
                move || {
                    let (Operands { op, dst, src, .. }, write) = state;
                    let mut alike = mask.written();
                    for &reg in &src[..N] {
                        alike &= registers.alike(reg);
                    }
                    if write(registers, mask, alike).is_none() {
                        formulas::execute(op, *dst, *src, registers, mask);
                    }
                },
            )
        })
    }
}
