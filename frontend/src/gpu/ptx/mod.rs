//! Lowers PTX statements, a file per instruction family.

mod arithmetic;
mod atomic;
mod bit_fields;
mod compare;
mod convert;
mod exchange;
mod float;
mod mbarrier;
mod memory;
mod mma_sync;
mod modifiers;
mod multimem;
mod operands;
mod sync;
mod tcgen05;
mod thread_async;
mod tma;
mod wgmma;

use rustc_hash::FxHashMap;
use tilesim_isa::gpu::Op;

use self::modifiers::{Modifiers, PtxType};
use super::builder::{Builder, Label, Scalar, Variable};
use super::{Lowered, Refusal, exactly, invalid, unsupported};
use crate::ptx::{Instruction, Operand, Statement};

/// More than any compiler declares in one statement of inline assembly.
const MAX_DECLARED_REGISTERS: u32 = 1 << 12;

/// One operand of an inline assembly, in the order of `$0`, `$1` and so on.
#[derive(Clone, Copy)]
pub enum Argument {
    Input(Scalar),
    Output {
        bits: u32,
    },
    /// An output that starts with a value.
    Tied(Scalar),
}

/// Lowers an inline assembly and returns its outputs.
pub fn lower_inline(
    builder: &mut Builder,
    statements: &[Statement],
    arguments: &[Argument],
) -> Lowered<Vec<Scalar>> {
    let outer_scope = builder.open_scope();
    let branches = has_labels(statements);
    let mut lowering = Lowering {
        builder,
        registers: Vec::new(),
        scopes: Vec::new(),
        branches,
        outer_scope,
        guard: None,
    };
    for argument in arguments {
        match *argument {
            Argument::Input(value) | Argument::Tied(value) => {
                lowering.declare(value.bits, Some(value))
            }
            Argument::Output { bits } => lowering.declare(bits, None),
        };
    }
    lowering.scope(statements, arguments.len())?;
    let outputs = arguments
        .iter()
        .enumerate()
        .filter(|(_, argument)| !matches!(argument, Argument::Input(_)));
    Ok(outputs.map(|(index, _)| lowering.value_of(index)).collect())
}

fn has_labels(statements: &[Statement]) -> bool {
    statements.iter().any(|statement| match statement {
        Statement::Scope(body) => has_labels(body),
        other => matches!(other, Statement::Label(_)),
    })
}

/// Straight-line code renames a register at each write, which lets the builder fold it like any
/// other value. Code with branches needs real variables.
#[derive(Clone, Copy)]
enum Register {
    Renamed { bits: u32, value: Option<Scalar> },
    Variable(Variable),
}

#[derive(Default)]
struct Scope<'p> {
    /// How many arguments the inline assembly has.
    arguments: usize,
    /// A name's index into the registers, and its declared width. 128 bits take two registers.
    registers: FxHashMap<String, (usize, u32)>,
    labels: FxHashMap<&'p str, Label>,
}

struct Lowering<'b, 'p> {
    builder: &'b mut Builder,
    /// The arguments come first.
    registers: Vec<Register>,
    scopes: Vec<Scope<'p>>,
    branches: bool,
    /// The builder's scope at the start, to which every label returns.
    outer_scope: usize,
    /// The predicate of the instruction being lowered.
    guard: Option<Scalar>,
}

impl<'p> Lowering<'_, 'p> {
    fn declare(&mut self, bits: u32, value: Option<Scalar>) -> usize {
        let register = if self.branches {
            let value = value.unwrap_or_else(|| self.builder.constant(0, bits));
            Register::Variable(self.builder.initialized_variable(value))
        } else {
            Register::Renamed { bits, value }
        };
        self.registers.push(register);
        self.registers.len() - 1
    }

    /// Declarations and labels are taken first, since a branch may cross them.
    fn scope(&mut self, statements: &'p [Statement], arguments: usize) -> Lowered {
        let mut scope = Scope { arguments, ..Scope::default() };
        for statement in statements {
            match statement {
                Statement::Label(name) => _ = scope.labels.insert(name, self.builder.label()),
                Statement::Registers { ty, names } => self.declare_names(&mut scope, ty, names)?,
                _ => {}
            }
        }
        self.scopes.push(scope);
        for statement in statements {
            match statement {
                Statement::Scope(body) => self.scope(body, arguments)?,
                Statement::Label(name) => {
                    let label = self.label(name)?;
                    self.builder.close_scope(self.outer_scope);
                    self.builder.bind(label);
                }
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                Statement::Directive(name) if name != ".pragma" => {
                    return unsupported(format!("the PTX directive `{name}` in inline assembly"));
                }
                Statement::Directive(_) | Statement::Registers { .. } => {}
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn declare_names(
        &mut self,
        scope: &mut Scope,
        ty: &str,
        names: &[(String, Option<u32>)],
    ) -> Lowered {
        let Some(bits) = PtxType::named(ty).map(PtxType::bits) else {
            return unsupported(format!("PTX registers of type `.{ty}`"));
        };
        for (name, count) in names {
            if self.registers.len() as u64 + u64::from(count.unwrap_or(1))
                > MAX_DECLARED_REGISTERS.into()
            {
                return unsupported(format!(
                    "more than {MAX_DECLARED_REGISTERS} registers in one inline assembly"
                ));
            }
            for number in 0..count.unwrap_or(1) {
                let index = self.declare(bits.min(64), None);
                if bits == 128 {
                    self.declare(64, None);
                }
                let name = if count.is_some() { format!("{name}{number}") } else { name.clone() };
                scope.registers.insert(name, (index, bits));
            }
        }
        Ok(())
    }

    fn label(&self, name: &str) -> Lowered<Label> {
        let found = self.scopes.iter().rev().find_map(|scope| scope.labels.get(name));
        found.copied().map_or_else(|| invalid(format!("label `{name}` is not defined")), Ok)
    }

    fn emit(&mut self, op: Op) -> Lowered {
        self.builder.emit_if(self.guard, op);
        Ok(())
    }

    fn instruction(&mut self, instruction: &Instruction) -> Lowered {
        let Instruction { guard, opcode, operands } = instruction;
        self.guard = guard.as_ref().map(|guard| self.read(guard, 1)).transpose()?;
        let (name, mut modifiers) = Modifiers::split(opcode);
        match self.dispatch(name, &mut modifiers, operands) {
            Err(Refusal::Invalid(cause)) if modifiers.are_all_taken() => {
                invalid(format!("`{opcode}`: {cause}"))
            }
            Err(Refusal::Unsupported(what)) if !what.is_empty() => unsupported(what),
            Ok(()) if modifiers.are_all_taken() => Ok(()),
            // A modifier that nothing took could change the meaning, the operands' too.
            _ => unsupported(format!("the PTX instruction `{opcode}`")),
        }
    }

    fn dispatch(&mut self, name: &str, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        match name {
            "mov" => self.mov(m, operands),
            "cvt" => self.cvt(m, operands),
            "st" | "red" if m.take("async") => self.async_store(name == "red", m, operands),
            "setp" | "set" => self.set_from_comparison(name == "setp", m, operands),
            "slct" => self.slct(m, operands),
            "testp" => self.testp(m, operands),
            "redux" => self.redux(m, operands),
            "match" => self.match_lanes(m, operands),
            "movmatrix" => self.movmatrix(m, operands),
            "ld" | "st" => self.load_or_store(name == "ld", m, operands),
            "atom" | "red" => self.atomic(name == "atom", m, operands),
            "ldmatrix" | "stmatrix" => self.matrix_transfer(name == "ldmatrix", m, operands),
            "multimem" => self.multimem(m, operands),
            "cvta" => self.cvta(m, operands),
            "mapa" => self.mapa(m, operands),
            "shfl" => self.shuffle(m, operands),
            "vote" => self.vote(m, operands),
            "elect" => self.elect(m, operands),
            "bar" | "barrier" => self.barrier(name == "bar", m, operands),
            "fence" | "membar" => self.fence(m),
            "mbarrier" => self.mbarrier(m, operands),
            "clusterlaunchcontrol" => self.cluster_launch_control(m, operands),
            "cp" if m.take("bulk") => self.bulk_copy(m, operands),
            "cp" => self.cp_async(m, operands),
            "mma" => self.mma_sync(m, operands),
            "wgmma" => self.wgmma(m, operands),
            "tcgen05" => self.tcgen05(m, operands),
            "bra" => {
                m.take("uni");
                let [Operand::Name(target)] = operands else { return invalid("expected a label") };
                let label = self.label(target)?;
                self.builder.branch_if(self.guard, label);
                Ok(())
            }
            "exit" => self.emit(Op::Exit),
            "trap" => self.emit(Op::Trap { message: "the kernel executed `trap`".into() }),
            // These affect only speed, or the order of whole launches, which never overlap here.
            "prefetch" | "prefetchu" | "nanosleep" | "setmaxnreg" | "griddepcontrol" => {
                m.take_all();
                Ok(())
            }
            _ => self.arithmetic(name, m, operands),
        }
    }
}

fn operands_of<const N: usize>(operands: &[Operand]) -> Lowered<&[Operand; N]> {
    exactly(operands, "operands")
}

/// For a form of an instruction that tilesim lacks. The caller names the whole opcode.
fn unknown_form<T>() -> Lowered<T> {
    unsupported(String::new())
}
