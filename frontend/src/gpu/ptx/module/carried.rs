//! Chooses the registers that must be carried in variables from block to block.
//!
//! A register that is only used where one definition must have reached it is renamed like any other
//! value, and so can be folded and fused.

use super::flow::Flow;
use super::function::{Block, Item};
use crate::gpu::ptx::scopes::Symbol;
use crate::gpu::ptx::{Lowering, Register};
use crate::ptx::{Instruction, Operand};

/// The operand that an instruction writes, if any, and whether it surely replaces all of that.
fn destination(instruction: &Instruction) -> Option<(&Operand, bool)> {
    let first = instruction
        .operands
        .first()
        .filter(|it| !matches!(it, Operand::Address(_) | Operand::Element(..)))?;
    let writes = match instruction.mnemonic() {
        "bra" | "brx" | "nanosleep" | "stackrestore" => false,
        "bar" | "barrier" => instruction.opcode.contains(".red"),
        "tcgen05" => instruction.opcode.starts_with("tcgen05.ld"),
        "call" => matches!(first, Operand::Vector(_)),
        _ => true,
    };
    writes.then_some((first, instruction.guard.is_none() && instruction.mnemonic() != "wgmma"))
}

/// The report of an mbarrier's wait, or what a load from tensor memory reduces to.
fn second_destination(instruction: &Instruction) -> Option<&Operand> {
    let may_have =
        instruction.mnemonic() == "mbarrier" || instruction.opcode.starts_with("tcgen05.ld");
    match &instruction.operands[..] {
        [_, second, Operand::Address(_), ..] if may_have => Some(second),
        _ => None,
    }
}

impl Lowering<'_, '_> {
    pub(super) fn choose_carried(&mut self, blocks: &[Block], flow: &Flow, first: usize) {
        #[derive(Clone, Copy, Default)]
        struct Writes {
            /// The last block that has any, and whether another has too.
            block: Option<usize>,
            are_spread: bool,
            replaced_in: Option<usize>,
        }
        let (mut writes, mut incoming) =
            (vec![Writes::default(); self.registers.len() - first], Vec::new());
        for &at in &flow.order {
            for &Item { instruction, scope, .. } in &blocks[at].items {
                self.scopes.current = scope;
                let for_each_register = |operand: &Operand, visit: &mut dyn FnMut(usize)| {
                    operand.for_each_name(&mut |name| {
                        let indices = self.scopes.find(name).map_or(0..0, Symbol::registers);
                        indices.for_each(|index| visit(index - first));
                    })
                };
                let written = destination(instruction);
                let replaces = written.is_some_and(|it| it.1);
                for operand in
                    instruction.guard.iter().chain(&instruction.operands[usize::from(replaces)..])
                {
                    for_each_register(operand, &mut |register| {
                        incoming.extend(
                            (writes[register].replaced_in != Some(at)).then_some((register, at)),
                        );
                    });
                }
                for operand in
                    written.map(|it| it.0).into_iter().chain(second_destination(instruction))
                {
                    for_each_register(operand, &mut |register| {
                        let own = &mut writes[register];
                        own.are_spread |=
                            own.block.replace(at).is_some_and(|earlier| earlier != at);
                        own.replaced_in = if replaces { Some(at) } else { own.replaced_in };
                    });
                }
            }
        }
        let is_carried = |&(register, at): &(usize, usize)| match writes[register] {
            Writes { block: Some(own), are_spread, .. } => {
                are_spread || own == at || !flow.dominates(own, at)
            }
            _ => false,
        };
        for index in incoming.iter().filter(|it| is_carried(it)).map(|it| first + it.0) {
            if let Register::Renamed { .. } = self.registers[index] {
                let value = self.value_of(index);
                let home = self.builder.initialized_variable(value);
                self.registers[index] = Register::Carried { home, value: None, is_changed: false };
            }
        }
    }
}
