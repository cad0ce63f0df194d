//! Tells legal PTX from illegal, as `ptxas` does, by the table in `forms/`.

mod names;
mod needs;
mod opcode;
mod operands;
mod pattern;
mod table;
mod types;

use std::ops::{ControlFlow, RangeInclusive};

use rustc_hash::FxHashMap;
use tilesim_isa::feature::Architecture;

use self::names::{Names, Symbol};
use self::needs::Platform;
pub(crate) use self::needs::first_version;
use self::opcode::{MAX_OPCODES, Resolved};
use self::operands::Operands;
use crate::ptx::{
    Instruction, Module, Position, Statement, Version, for_each_statement, parse_module,
};

/// The table has every form of these. Earlier ones had defaults for modifiers that are now required.
const KNOWN: RangeInclusive<Version> = Version(6, 5)..=Version(9, 5);

/// Why `ptxas` refuses an instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It is legal nowhere.
    Malformed(String),
    /// The module's `.target` or `.version` does not have it.
    Lacked(String),
}

/// Takes each illegal instruction, and says whether to look for more.
pub(crate) type Report<'r> = &'r mut dyn FnMut(Position, Reason) -> ControlFlow<()>;

pub(crate) struct Judge {
    platform: Platform,
    /// Spares a lock for each instruction.
    opcodes: FxHashMap<String, Resolved>,
}

impl Judge {
    /// For inline assembly, whose compiler picks the newest version.
    pub fn for_chip(target: Architecture) -> Judge {
        Judge {
            platform: Platform { target, version: *KNOWN.end() },
            opcodes: FxHashMap::default(),
        }
    }

    /// LLVM chooses the registers, so the lowering judges the operands.
    pub fn assembly(&mut self, statements: &[Statement]) -> Result<(), Reason> {
        let (mut verdict, names) = (Ok(()), Names::new(&|_| Some(Symbol::Unknown)));
        for_each_statement(statements, &mut |statement| {
            if let (Statement::Instruction(instruction), Ok(())) = (statement, &verdict) {
                verdict = match self.instruction(instruction, &names) {
                    Err(Reason::Malformed(_)) if self.opcodes[&instruction.opcode].is_ok() => {
                        Ok(())
                    }
                    other => other,
                };
            }
        });
        verdict
    }

    fn scope<'p>(
        &mut self,
        body: &'p [Statement],
        names: &mut Names<'p>,
        report: Report,
    ) -> ControlFlow<()> {
        names.open(body);
        for statement in body {
            match statement {
                Statement::Scope(inner) => self.scope(inner, names, report)?,
                Statement::Registers { ty, names: declared } => {
                    names.declare_registers(ty, declared)
                }
                Statement::Variables(variables) => names.declare_variables(variables),
                Statement::Instruction(instruction) => match self.instruction(instruction, names) {
                    Err(Reason::Malformed(_)) if !KNOWN.contains(&self.platform.version) => {}
                    Err(reason) => report(instruction.at, reason)?,
                    Ok(()) => {}
                },
                _ => {}
            }
        }
        names.close();
        ControlFlow::Continue(())
    }

    fn instruction(&mut self, instruction: &Instruction, names: &Names) -> Result<(), Reason> {
        let (opcode, platform) = (&instruction.opcode, self.platform);
        let check = |resolved: &Resolved| match &**resolved {
            Ok(signatures) => Operands { names, platform }.check(instruction, signatures),
            Err(cause) => Err(Reason::Malformed(cause.clone())),
        };
        if let Some(resolved) = self.opcodes.get(opcode) {
            return check(resolved);
        }
        if self.opcodes.len() == MAX_OPCODES {
            self.opcodes.clear();
        }
        check(self.opcodes.entry(opcode.clone()).or_insert(opcode::resolve(opcode)))
    }
}

/// Follows a module while it is parsed, since a function's tree is soon dropped.
#[derive(Default)]
pub(crate) struct ModuleJudge {
    judge: Option<Judge>,
    /// The place of each variable in the module's list, or `None` for a function.
    globals: FxHashMap<String, Option<usize>>,
    variables: usize,
}

impl ModuleJudge {
    /// Checks the function that has just been parsed.
    pub fn last_function(&mut self, module: &Module, report: Report) -> ControlFlow<()> {
        let (Some(function), Some(target)) =
            (module.functions.last(), Architecture::named(&module.target.0))
        else {
            return ControlFlow::Continue(());
        };
        let new = module.variables.iter().enumerate().skip(self.variables);
        self.globals.extend(new.map(|(at, variable)| (variable.name.clone(), Some(at))));
        self.globals.insert(function.name.clone(), None);
        self.variables = module.variables.len();
        let outer = |name: &str| {
            let variable = |at: usize| Symbol::Variable(&module.variables[at].space);
            self.globals.get(name).map(|found| found.map_or(Symbol::Function, variable))
        };
        let mut names = Names::new(&outer);
        names.declare_variables(&function.results);
        names.declare_variables(&function.parameters);
        let platform = Platform { target, version: module.version };
        let judge =
            self.judge.get_or_insert_with(|| Judge { platform, opcodes: FxHashMap::default() });
        judge.scope(function.statements(), &mut names, report)
    }
}

/// Every instruction of a module that `ptxas` would refuse, by its line. It fails on bad syntax.
pub fn illegal_instructions(text: &str) -> Result<Vec<(usize, Reason)>, String> {
    let (mut judge, mut all) = (ModuleJudge::default(), Vec::new());
    let parsed = parse_module(text, |_| true, &mut |module| {
        let _ = judge.last_function(module, &mut |at, reason| {
            all.push((at.line, reason));
            ControlFlow::Continue(())
        });
    });
    parsed.map(|_| all).map_err(|error| error.to_string())
}

/// `a, b or c`
fn either(choices: impl Iterator<Item = String>) -> String {
    let mut choices: Vec<_> = choices.collect();
    let last = choices.pop().unwrap_or_default();
    if choices.is_empty() { last } else { format!("{} or {last}", choices.join(", ")) }
}
