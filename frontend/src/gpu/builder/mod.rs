//! Emits instructions over virtual registers, folding and sharing values as it goes.

mod allocate;
mod approximate;
mod bits;
mod chain;
mod coalesce;
mod contract;
mod dead_code;
mod local_arrays;
mod provenance;
mod recursion;
mod simplify;
mod special;

use rustc_hash::FxHashMap;
use tilesim_isa::SiteId;
use tilesim_isa::gpu::alu::{AluOp, Comparison, IntOp};
use tilesim_isa::gpu::{Guard, Instruction, Op, Reg, Shape, SharedId, Special};
use tilesim_isa::number::low_mask;
use tilesim_isa::target::Gpu;

pub use self::approximate::Division;
pub use self::contract::Fuser;
pub use self::provenance::PointerUse;
pub use self::special::VECTORS as SPECIAL_VECTORS;

/// One value per lane, of at most 64 bits. It does not change while it is in scope.
#[derive(Clone, Copy, Debug)]
pub struct Scalar {
    pub reg: Reg,
    pub bits: u32,
    /// The shared buffer whose address the value was computed from.
    pub origin: Option<SharedId>,
}

/// A register that is assigned more than once.
#[derive(Clone, Copy, Debug)]
pub struct Variable(Scalar);

impl Variable {
    /// The variable itself as a value, for a scope in which it is not assigned.
    pub fn unchanging(self) -> Scalar {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(u32);

/// What is known of a virtual register.
#[derive(Clone, Copy)]
enum Definition {
    Opaque { bits: u32 },
    Constant(u64),
    Alu { bits: u32, op: AluOp, src: [Scalar; 3] },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Expression {
    Alu(AluOp, [Reg; 3], u32),
    Special(Special),
}

pub struct Builder {
    /// The line of the instructions that are emitted next.
    pub site: SiteId,
    pub shape: Shape,
    /// If not, the shape has the largest grid, and the program serves any.
    pub knows_grid: bool,
    /// How much of the shape's shared memory is not dynamic.
    pub static_shared_bytes: u32,
    pub has_explicit_cluster: bool,
    /// Whether a shuffle or a vote may serve lanes in another branch, and so is never dead.
    pub keeps_exchanges: bool,
    /// Whether the `tcgen05` instructions so far are for a block pair, if any has said.
    pub is_paired: Option<bool>,
    pub local_arrays: local_arrays::LocalArrays,
    /// The addresses that the kernel puts into tensor maps, which are followed by its copies.
    pub mapped_addresses: Vec<Reg>,
    pub device: tilesim_isa::gpu::Device,
    pub chip: &'static Gpu,
    instructions: Vec<Instruction>,
    /// By virtual slot.
    definitions: Vec<Definition>,
    constants: FxHashMap<u64, Reg>,
    /// The expressions that were computed on every path to here, and the order they came in.
    available: FxHashMap<Expression, Reg>,
    available_order: Vec<Expression>,
    /// Where each label is bound.
    labels: Vec<u32>,
    recursive_calls: Vec<recursion::RecursiveCall>,
    contractions: contract::Contractions,
    pub stand_ins: tilesim_isa::StandIns,
}

/// What the builder leaves for a program.
pub struct Code {
    pub instructions: Vec<Instruction>,
    pub constants: Vec<(Reg, u64)>,
    pub slots: u32,
    pub stand_ins: tilesim_isa::StandIns,
}

impl Builder {
    pub fn new(chip: &'static Gpu) -> Self {
        Builder {
            chip,
            site: SiteId::UNKNOWN,
            device: tilesim_isa::gpu::Device::ALONE,
            shape: Shape { grid: [1; 3], cluster: [1; 3], block: [1; 3], shared_bytes: 0 },
            knows_grid: true,
            static_shared_bytes: 0,
            has_explicit_cluster: false,
            keeps_exchanges: false,
            recursive_calls: Vec::new(),
            is_paired: None,
            local_arrays: Default::default(),
            mapped_addresses: Vec::new(),
            instructions: Vec::new(),
            definitions: Vec::new(),
            constants: FxHashMap::default(),
            available: FxHashMap::default(),
            available_order: Vec::new(),
            labels: Vec::new(),
            contractions: contract::Contractions::default(),
            stand_ins: Default::default(),
        }
    }

    pub fn finish(mut self) -> Code {
        let registers = self.definitions.len();
        let live = dead_code::find_live(&mut self.instructions, registers, self.keeps_exchanges);
        dead_code::retain(&mut self.instructions, &mut self.labels, live);
        self.list_preserved_registers();
        let needed = coalesce::rename(&mut self.instructions, &self.labels, registers);
        dead_code::retain(&mut self.instructions, &mut self.labels, needed);
        for instruction in &mut self.instructions {
            if let Op::Branch { target } = &mut instruction.op {
                *target = self.labels[*target as usize];
            }
        }
        chain::link(&mut self.instructions, registers);
        Code {
            stand_ins: self.stand_ins,
            ..allocate::assign_slots(self.instructions, &self.definitions)
        }
    }

    pub fn len(&self) -> usize {
        self.instructions.len()
    }

    /// How many instructions have followed a label that is bound.
    pub fn len_since(&self, label: Label) -> usize {
        self.len() - self.labels[label.0 as usize] as usize
    }

    /// The operations from an earlier [`Builder::len`] on.
    pub fn emitted_since(&mut self, first: usize) -> impl Iterator<Item = &mut Op> {
        self.instructions[first..].iter_mut().map(|instruction| &mut instruction.op)
    }

    /// Says that the instruction being lowered may not have a chip's bits.
    pub fn mark_stand_in(&mut self, name: &str) {
        self.stand_ins.mark(name, self.site);
    }

    pub fn emit(&mut self, op: Op) {
        self.emit_if(None, op);
    }

    pub fn emit_if(&mut self, predicate: Option<Scalar>, op: Op) {
        self.emit_guarded(predicate, false, op);
    }

    fn emit_guarded(&mut self, predicate: Option<Scalar>, negated: bool, op: Op) {
        let guard = match predicate.map(|predicate| (predicate.reg, self.known(predicate))) {
            Some((predicate, None)) => Some(Guard { predicate, negated }),
            Some((_, Some(value))) if (value != 0) == negated => return,
            _ => None,
        };
        self.instructions.push(Instruction { op, guard, site: self.site });
    }

    fn define(&mut self, bits: u32, definition: Definition) -> Scalar {
        let reg = Reg::new(self.definitions.len() as u32, bits > 32);
        self.definitions.push(definition);
        Scalar { reg, bits, origin: None }
    }

    /// A register for an instruction's result.
    pub fn fresh(&mut self, bits: u32) -> Scalar {
        self.define(bits, Definition::Opaque { bits })
    }

    pub fn constant(&mut self, value: u64, bits: u32) -> Scalar {
        let value = value & low_mask(bits);
        if let Some(&reg) = self.constants.get(&value) {
            return Scalar { reg, bits, origin: None };
        }
        let constant = self.define(64 - value.leading_zeros(), Definition::Constant(value));
        self.constants.insert(value, constant.reg);
        Scalar { bits, ..constant }
    }

    pub fn known(&self, value: Scalar) -> Option<u64> {
        self.value_in(value.reg)
    }

    fn value_in(&self, reg: Reg) -> Option<u64> {
        match self.definitions[reg.slot()] {
            Definition::Constant(constant) => Some(constant),
            _ => None,
        }
    }

    /// `op` of one to three operands, with a result of `bits` bits.
    pub fn alu(&mut self, op: AluOp, bits: u32, operands: &[Scalar]) -> Scalar {
        let src = std::array::from_fn(|at| *operands.get(at).unwrap_or(&operands[0]));
        let origin = simplify::origin(op, operands);
        if let Some(simpler) = self.simplify(op, bits, src) {
            return Scalar { reg: simpler.reg, bits, origin };
        }
        let regs = src.map(|operand| operand.reg);
        let definition = Definition::Alu { bits, op, src };
        let emit = |dst| Op::Alu { op, dst, src: regs };
        Scalar { origin, ..self.share(Expression::Alu(op, regs, bits), bits, definition, emit) }
    }

    /// The register that already holds `expression`, or else a new one.
    fn share(
        &mut self,
        expression: Expression,
        bits: u32,
        definition: Definition,
        op: impl FnOnce(Reg) -> Op,
    ) -> Scalar {
        if let Some(&reg) = self.available.get(&expression) {
            return Scalar { reg, bits, origin: None };
        }
        let result = self.define(bits, definition);
        self.emit(op(result.reg));
        self.available.insert(expression, result.reg);
        self.available_order.push(expression);
        result
    }

    /// `a op b`, as wide as `a`.
    pub fn int(&mut self, op: IntOp, a: Scalar, b: Scalar) -> Scalar {
        self.alu(AluOp::Int(op, a.bits as u8), a.bits, &[a, b])
    }

    pub fn int_with(&mut self, op: IntOp, a: Scalar, constant: u64) -> Scalar {
        let b = self.constant(constant, a.bits);
        self.int(op, a, b)
    }

    pub fn compare(&mut self, comparison: Comparison, a: Scalar, b: Scalar) -> Scalar {
        self.alu(AluOp::Compare(comparison, a.bits as u8), 1, &[a, b])
    }

    pub fn compare_with(&mut self, comparison: Comparison, a: Scalar, constant: u64) -> Scalar {
        let b = self.constant(constant, a.bits);
        self.compare(comparison, a, b)
    }

    pub fn not(&mut self, value: Scalar) -> Scalar {
        self.int_with(IntOp::Xor, value, u64::MAX)
    }

    pub fn select(&mut self, predicate: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar {
        self.alu(AluOp::Select, if_true.bits, &[predicate, if_true, if_false])
    }

    /// A variable that is assigned on every path before it is used.
    pub fn variable(&mut self, bits: u32) -> Variable {
        Variable(self.fresh(bits))
    }

    pub fn initialized_variable(&mut self, value: Scalar) -> Variable {
        let variable = self.variable(value.bits);
        self.assign(None, variable, value);
        variable
    }

    pub fn assign(&mut self, predicate: Option<Scalar>, variable: Variable, value: Scalar) {
        let value = self.resize(value, variable.0.bits);
        if value.reg != variable.0.reg {
            self.emit_if(
                predicate,
                Op::Alu { op: AluOp::Move, dst: variable.0.reg, src: [value.reg; 3] },
            );
        }
    }

    /// Assigns all the variables at once, although some may be among the values.
    pub fn assign_all(&mut self, variables: &[Variable], values: &[Scalar]) {
        let targets: rustc_hash::FxHashSet<Reg> = variables.iter().map(|v| v.0.reg).collect();
        let saved = |(variable, &value): (&Variable, &Scalar)| {
            let is_overwritten = value.reg != variable.0.reg && targets.contains(&value.reg);
            if is_overwritten { self.initialized_variable(value).0 } else { value }
        };
        let values: Vec<Scalar> = variables.iter().zip(values).map(saved).collect();
        for (&variable, value) in variables.iter().zip(values) {
            self.assign(None, variable, value);
        }
    }

    /// The value that `variable` has now.
    pub fn snapshot(&mut self, variable: Variable) -> Scalar {
        self.initialized_variable(variable.0).0
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() as u32 - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.instructions.len() as u32;
    }

    pub fn branch_if(&mut self, predicate: Option<Scalar>, label: Label) {
        self.emit_if(predicate, Op::Branch { target: label.0 });
    }

    pub fn branch_unless(&mut self, predicate: Scalar, label: Label) {
        self.emit_guarded(Some(predicate), true, Op::Branch { target: label.0 });
    }

    /// Marks the start of code that not every later instruction is reached through.
    pub fn open_scope(&self) -> usize {
        self.available_order.len()
    }

    /// Stops sharing what was computed since the scope was opened.
    pub fn close_scope(&mut self, scope: usize) {
        for expression in self.available_order.drain(scope..) {
            self.available.remove(&expression);
        }
    }
}
