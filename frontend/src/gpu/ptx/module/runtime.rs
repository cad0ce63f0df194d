//! The functions that CUDA provides to a kernel. Each becomes an instruction.

use tilesim_isa::gpu::heap::HeapOp;
use tilesim_isa::gpu::{Op, Reg};

use super::call::Actuals;
use crate::gpu::Lowered;
use crate::gpu::ptx::Lowering;
use crate::gpu::ptx::modifiers::PtxType;
use crate::ptx::Operand;

const ALIGNED_MALLOC: &str = "__cuda_syscall_aligned_malloc";
pub(super) const HEAP_FUNCTIONS: [&str; 3] = ["malloc", ALIGNED_MALLOC, "free"];

fn unsigned(bits: u8) -> PtxType {
    PtxType { number: tilesim_isa::gpu::alu::Number::Unsigned(bits), count: 1 }
}

impl Lowering<'_, '_> {
    /// For a function that the module only declares.
    pub(super) fn call_runtime(&mut self, name: &str, actuals: Actuals) -> Lowered {
        match (name, actuals.arguments) {
            ("vprintf", [format, values]) => {
                let operands = [self.argument(format, 64)?, self.argument(values, 64)?];
                self.emit(Op::PrintFromMemory(operands))
            }
            ("__assertfail", [text, file, line, ..]) => {
                let operands =
                    [self.argument(text, 64)?, self.argument(file, 64)?, self.argument(line, 32)?];
                self.emit(Op::FailAssertion(operands))
            }
            ("malloc", [bytes]) => self.malloc(bytes, &Operand::Integer(1), actuals.results),
            (ALIGNED_MALLOC, [bytes, alignment]) => self.malloc(bytes, alignment, actuals.results),
            ("free", [pointer]) => {
                let pointer = self.argument(pointer, 64)?;
                self.emit(Op::Heap(HeapOp::Free { pointer }))
            }
            _ => self.emit(Op::Unsupported {
                what: format!("a call of `{name}`, which the module does not define").into(),
            }),
        }
    }

    fn malloc(&mut self, bytes: &Operand, alignment: &Operand, results: &[Operand]) -> Lowered {
        let (bytes, alignment) = (self.argument(bytes, 64)?, self.argument(alignment, 64)?);
        let pointer = self.builder.fresh(64);
        self.emit(Op::Heap(HeapOp::Allocate { dst: pointer.reg, bytes, alignment }))?;
        results.iter().try_for_each(|result| self.deliver(result, &[pointer], unsigned(64)))
    }

    fn argument(&mut self, actual: &Operand, bits: u8) -> Lowered<Reg> {
        Ok(self.fetch(actual, unsigned(bits), 1)?[0].reg)
    }
}
