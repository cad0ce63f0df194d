//! Tells apart the arrays that LLVM has merged into a function's one `__local_depot`.
//!
//! It takes the address of each with `add.u64 %rd, %SP, offset`, or the same from `%SPL`, and reaches
//! the elements from there with `add.s64`. So an array ends where the next starts, at the latest.

use tilesim_isa::gpu::LocalArray;
use tilesim_isa::gpu::address::split_local;

use super::for_each_statement;
use crate::gpu::ptx::Lowering;
use crate::gpu::ptx::scopes::{Place, Symbol};
use crate::ptx::{Instruction, Operand, Statement, Variable};

pub(super) struct Depot<'p> {
    variable: &'p Variable,
    /// The offsets of its arrays, in order.
    starts: Vec<u64>,
}

/// The offset of the array whose address an instruction takes.
fn array_start(instruction: &Instruction) -> Option<u64> {
    match &instruction.operands[..] {
        [_, Operand::Name(base), Operand::Integer(offset)]
            if instruction.opcode == "add.u64" && matches!(&**base, "%SP" | "%SPL") =>
        {
            Some(*offset)
        }
        _ => None,
    }
}

impl<'p> Depot<'p> {
    pub fn of(body: &'p [Statement]) -> Option<Depot<'p>> {
        let is_depot = |it: &&Variable| it.name.starts_with("__local_depot") && it.ty == "b8";
        let variable = body.iter().find_map(|statement| match statement {
            Statement::Variables(variables) => variables.iter().find(is_depot),
            _ => None,
        })?;
        let mut starts = Vec::new();
        for_each_statement(body, &mut |statement| {
            if let Statement::Instruction(instruction) = statement {
                starts.extend(array_start(instruction));
            }
        });
        starts.sort_unstable();
        starts.dedup();
        Some(Depot { variable, starts })
    }
}

impl Lowering<'_, '_> {
    /// For an instruction that takes the address of an array, one whose result has that array's bounds.
    pub(super) fn bounded(
        &mut self,
        instruction: &Instruction,
        depot: &Depot,
    ) -> Option<Instruction> {
        let (offset, name) = (array_start(instruction)?, &depot.variable.name);
        let Symbol::Variable(Place::Local(whole)) = self.scopes.find(name)? else { return None };
        let size = depot.variable.count.filter(|&size| offset < size)?;
        let next = depot.starts.get(depot.starts.partition_point(|&start| start <= offset));
        let address = self.builder.local_arrays.address_of(LocalArray {
            name: format!("the local array at byte {offset} of `{name}`"),
            start: split_local(whole).1 as u32 + offset as u32,
            bytes: (next.map_or(size, |&next| next.min(size)) - offset) as u32,
        });
        let mut bounded = instruction.clone();
        bounded.operands[2] = Operand::Integer(u64::from(address).wrapping_sub(whole.into()));
        Some(bounded)
    }
}
