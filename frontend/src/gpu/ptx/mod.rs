//! Lowers PTX statements, a file per instruction family.

mod arithmetic;
mod atomic;
mod bit_fields;
mod carry;
mod compare;
mod convert;
mod convert_packed;
mod exchange;
mod float;
mod mbarrier;
mod memory;
mod mma_sync;
mod modifiers;
mod module;
mod multimem;
mod operands;
mod quad_pairs;
mod scopes;
mod stack;
mod sync;
mod tcgen05;
mod tensor_map;
mod thread_async;
mod tma;
mod vectors;
mod video;
mod wgmma;
mod windows;
mod wmma;

use rustc_hash::FxHashSet;
use tilesim_isa::gpu::{Op, Special};

use self::modifiers::{Modifiers, PtxType};
use self::module::Linkage;
pub use self::module::{Bound, Global, PtxModule, Signature};
use self::scopes::{Scopes, Symbol};
use super::builder::{Builder, Label, Scalar, Variable};
use super::{Lowered, Refusal, exactly, invalid, unsupported};
use crate::ptx::{Instruction, Operand, Statement};

/// More than any compiler declares, in one inline assembly and in a whole kernel.
const MAX_DECLARED_REGISTERS: [usize; 2] = [1 << 12, 1 << 21];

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
    let mut lowering = Lowering::new(builder, None);
    (lowering.branches, lowering.arguments) = (has_labels(statements), arguments.len());
    for argument in arguments {
        match *argument {
            Argument::Input(value) | Argument::Tied(value) => {
                lowering.declare(value.bits, Some(value))
            }
            Argument::Output { bits } => lowering.declare(bits, None),
        };
    }
    let outer_scope = lowering.builder.open_scope();
    lowering.inline_scope(statements, outer_scope)?;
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
    Renamed {
        bits: u32,
        value: Option<Scalar>,
    },
    Variable(Variable),
    /// In a function: renamed within each basic block, and kept in `home` between them.
    Carried {
        home: Variable,
        value: Option<Scalar>,
        is_changed: bool,
    },
}

struct Lowering<'b, 'p> {
    builder: &'b mut Builder,
    /// An inline assembly's arguments come first.
    registers: Vec<Register>,
    arguments: usize,
    scopes: Scopes<'p>,
    /// Whether it is an inline assembly with labels.
    branches: bool,
    /// Absent in an inline assembly.
    linkage: Option<&'b mut Linkage<'p>>,
    /// The carried registers that have a value in this basic block.
    held: Vec<usize>,
    /// The flag that `add.cc` has set in this basic block.
    carry: Option<Scalar>,
    /// Where a function keeps that flag between its blocks.
    carry_home: Option<Variable>,
    /// The predicate of the instruction being lowered.
    guard: Option<Scalar>,
    /// The registers that `wgmma`s have written since the last wait, in the order of the text.
    accumulators: FxHashSet<usize>,
}

impl<'b, 'p> Lowering<'b, 'p> {
    fn new(builder: &'b mut Builder, linkage: Option<&'b mut Linkage<'p>>) -> Self {
        let carry_home = linkage.is_some().then(|| {
            let clear = builder.constant(0, 1);
            builder.initialized_variable(clear)
        });
        Lowering {
            carry_home,
            builder,
            registers: Vec::new(),
            arguments: 0,
            scopes: Scopes::default(),
            branches: false,
            linkage,
            held: Vec::new(),
            carry: None,
            guard: None,
            accumulators: FxHashSet::default(),
        }
    }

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
    fn open_scope(&mut self, statements: &'p [Statement]) -> Lowered {
        self.scopes.open();
        for statement in statements {
            match statement {
                Statement::Label(name) => {
                    self.scopes.declare(name, Symbol::Label(self.builder.label()))
                }
                Statement::BranchTargets(name, labels) => {
                    self.scopes.declare(name, Symbol::Targets(labels))
                }
                Statement::Registers { ty, names } => {
                    for (name, count) in names {
                        self.declare_registers(ty, name, *count)?;
                    }
                }
                Statement::Variables(variables) => {
                    variables.iter().try_for_each(|variable| self.declare_variable(variable))?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Every label returns to the builder's `outer_scope`.
    fn inline_scope(&mut self, statements: &'p [Statement], outer_scope: usize) -> Lowered {
        self.open_scope(statements)?;
        for statement in statements {
            match statement {
                Statement::Scope(body) => self.inline_scope(body, outer_scope)?,
                Statement::Label(name) => {
                    let label = self.label(name)?;
                    self.builder.close_scope(outer_scope);
                    self.builder.bind(label);
                    self.carry = None;
                }
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                Statement::Directive(name) if name != ".pragma" => {
                    return unsupported(format!("the PTX directive `{name}` in inline assembly"));
                }
                _ => {}
            }
        }
        self.scopes.close();
        Ok(())
    }

    /// `name`, or with a `count`, `name0` and so on.
    fn declare_registers(&mut self, ty: &str, name: &'p str, count: Option<u32>) -> Lowered {
        let (length, element) = match ty.split_once('.') {
            Some(("v2", element)) => (2, element),
            Some(("v4", element)) => (4, element),
            _ => (1, ty),
        };
        let bits = PtxType::named(element).map(PtxType::bits);
        let Some(bits) = bits.filter(|&bits| length == 1 || bits <= 64) else {
            return unsupported(format!("PTX registers of type `.{ty}`"));
        };
        let (index, most) =
            (self.registers.len(), MAX_DECLARED_REGISTERS[usize::from(self.linkage.is_some())]);
        let first = match length {
            1 => Symbol::Register { index, bits },
            _ => Symbol::Vector { index, bits, length },
        };
        let slots = count.unwrap_or(1) as usize * first.registers().len();
        if index + slots > most {
            return unsupported(format!("more than {most} PTX registers"));
        }
        self.spend(slots)?;
        (0..slots).for_each(|_| _ = self.declare(bits.min(64), None));
        self.scopes.declare_registers(name, count, first);
        Ok(())
    }

    fn label(&self, name: &str) -> Lowered<Label> {
        match self.scopes.find(name) {
            Some(Symbol::Label(label)) => Ok(label),
            _ => invalid(format!("label `{name}` is not defined")),
        }
    }

    fn emit(&mut self, op: Op) -> Lowered {
        self.builder.emit_if(self.guard, op);
        Ok(())
    }

    fn instruction(&mut self, instruction: &Instruction) -> Lowered {
        let Instruction { guard, opcode, operands, .. } = instruction;
        self.guard = guard.as_ref().map(|guard| self.read(guard, 1)).transpose()?;
        let (name, mut modifiers) = Modifiers::split(opcode);
        let (first, spelt_out) = (self.builder.len(), self.with_vectors_spelt_out(operands));
        let lowered = self.dispatch(name, &mut modifiers, spelt_out.as_ref().unwrap_or(operands));
        // A call's instructions have opcodes of their own.
        if name != "call" {
            self.builder.emitted_since(first).for_each(|op| windows::confine(op, opcode));
        }
        match lowered {
            Err(Refusal::Invalid(cause)) if modifiers.are_all_taken() => {
                invalid(format!("`{opcode}`: {cause}"))
            }
            Err(Refusal::Unsupported(what)) if !what.is_empty() => unsupported(what),
            Err(refusal @ (Refusal::Located(_) | Refusal::Lacks(_) | Refusal::Assembler(_))) => {
                Err(refusal)
            }
            Ok(()) if modifiers.are_all_taken() => Ok(()),
            // A modifier that nothing took could change the meaning, the operands' too.
            _ => unsupported(format!("the PTX instruction `{opcode}`")),
        }
    }

    fn setmaxnreg(&mut self, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        m.allow(&["sync", "aligned", "u32"]);
        let increases = m.require(&[("inc", true), ("dec", false)])?;
        match self.immediate(&operands_of::<1>(operands)?[0])? {
            count @ 24..=256 if count % 8 == 0 => {
                self.emit(Op::SetRegisters { count: count as u32, increases })
            }
            count => Err(Refusal::Assembler(format!(
                "`setmaxnreg` takes a multiple of 8 from 24 to 256, not {count}"
            ))),
        }
    }

    fn dispatch(&mut self, name: &str, m: &mut Modifiers, operands: &[Operand]) -> Lowered {
        match name {
            "mov" if m.has("v2") || m.has("v4") => self.move_vector(m, operands),
            "mov" => self.mov(m, operands),
            "cvt" => self.cvt(m, operands),
            "st" | "red" if m.take("async") => self.async_store(name == "red", m, operands),
            "setp" | "set" => self.set_from_comparison(name == "setp", m, operands),
            "lop3" => self.lop3(m, operands),
            "slct" => self.slct(m, operands),
            "testp" => self.testp(m, operands),
            "redux" => self.redux(m, operands),
            "match" => self.match_lanes(m, operands),
            "movmatrix" => self.movmatrix(m, operands),
            "st" if m.take("bulk") => self.bulk_store(m, operands),
            "discard" => self.discard(m, operands),
            "alloca" | "stacksave" | "stackrestore" => self.stack(name, m, operands),
            "ld" | "ldu" | "st" => self.load_or_store(name != "st", m, operands),
            "addc" | "subc" | "madc" => self.with_carry(name, m, operands),
            "add" | "sub" | "mad" if m.has("cc") => self.with_carry(name, m, operands),
            "isspacep" => self.isspacep(m, operands),
            "getctarank" => self.getctarank(m, operands),
            "tensormap" => self.tensor_map(m, operands),
            "activemask" => {
                m.take("b32");
                let lanes = self.builder.fresh(32);
                self.emit(Op::Special { dst: lanes.reg, which: Special::ActiveLanes })?;
                self.write(&operands_of::<1>(operands)?[0], lanes)
            }
            // A policy is only ever a hint to the caches.
            "createpolicy" => {
                m.take_all();
                let policy = self.builder.constant(0, 64);
                operands.iter().take(1).try_for_each(|dst| self.write(dst, policy))
            }
            "atom" | "red" => self.atomic(name == "atom", m, operands),
            "ldmatrix" | "stmatrix" => self.matrix_transfer(name == "ldmatrix", m, operands),
            "multimem" if m.has("bulk") => self.multimem_copy(m, operands),
            "multimem" => self.multimem(m, operands),
            "cvta" => self.cvta(m, operands),
            "mapa" => self.mapa(m, operands),
            "shfl" => self.shuffle(m, operands),
            "vote" => self.vote(m, operands),
            "elect" => self.elect(m, operands),
            "bar" | "barrier" => self.barrier(name == "bar", m, operands),
            "fence" | "membar" => self.fence(name == "membar", m, operands),
            "mbarrier" => self.mbarrier(m, operands),
            "clusterlaunchcontrol" => self.cluster_launch_control(m, operands),
            "cp" if m.take("bulk") => self.bulk_copy(m, operands),
            "cp" => self.cp_async(m, operands),
            "mma" => self.mma_sync(m, operands),
            "wmma" => self.wmma(m, operands),
            "wgmma" => self.wgmma(m, operands),
            "tcgen05" => self.tcgen05(m, operands),
            "bra" => {
                m.take("uni");
                let [Operand::Name(target)] = operands else { return invalid("expected a label") };
                let label = self.label(target)?;
                self.store_carried();
                self.builder.branch_if(self.guard, label);
                Ok(())
            }
            "brx" if m.take("idx") => self.indexed_branch(m, operands),
            "call" if self.linkage.is_some() => self.call(m, operands),
            "ret" if self.linkage.is_some() => {
                m.take("uni");
                self.leave()
            }
            "setmaxnreg" => self.setmaxnreg(m, operands),
            "exit" => self.emit(Op::Exit),
            "trap" | "brkpt" => {
                self.emit(Op::Trap { message: format!("the kernel executed `{name}`").into() })
            }
            // These affect only speed, or the order of whole launches, which never overlap here.
            "prefetch" | "prefetchu" | "nanosleep" | "griddepcontrol" | "applypriority"
            | "pmevent" => {
                m.take_all();
                Ok(())
            }
            _ if name.starts_with('v') => self.video(name, m, operands),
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
