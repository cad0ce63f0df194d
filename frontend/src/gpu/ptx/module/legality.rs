//! What the assembler refuses in any function of a module, whether or not it runs.

use std::ops::ControlFlow;

use tilesim_isa::Unsupported;
use tilesim_isa::feature::Architecture;
use tilesim_isa::target::Gpu;

use super::for_each_statement;
use super::sites::Locations;
use crate::Error;
use crate::legality::{ModuleJudge, Reason, first_version};
use crate::ptx::{Module, Position, Statement};

#[derive(Default)]
pub(super) struct Legality {
    judge: ModuleJudge,
    /// The first illegal instruction, and its function.
    first: Option<(usize, Position, Reason)>,
}

impl Legality {
    pub fn follow(&mut self, module: &Module) {
        if self.first.is_none() {
            let _ = self.judge.last_function(module, &mut |at, reason| {
                self.first = Some((module.functions.len() - 1, at, reason));
                ControlFlow::Break(())
            });
        }
    }

    pub fn verdict(
        self,
        module: &Module,
        chip: &Gpu,
        locations: &mut Locations,
    ) -> Result<(), Error> {
        check_header(module, chip, locations)?;
        let (function, at, cause) = match self.first {
            None => return Ok(()),
            Some((_, at, Reason::Malformed(cause))) => return Err(locations.malformed(at, cause)),
            Some((function, at, Reason::Lacked(cause))) => (&module.functions[function], at, cause),
        };
        let (mut source, mut is_passed) = (locations.enter(None), false);
        for_each_statement(function.statements(), &mut |statement| match statement {
            Statement::Location(location) if !is_passed => {
                source = locations.follow(location).or(source)
            }
            Statement::Instruction(instruction) => is_passed |= instruction.at == at,
            _ => {}
        });
        let site = source.map_or_else(|| locations.in_module(at), |id| locations.sites[id].clone());
        Err(Error::Refused { cause, by: "`ptxas`", site })
    }
}

fn check_header(module: &Module, chip: &Gpu, locations: &Locations) -> Result<(), Error> {
    let (target, at) = (&module.target.0, module.target.1);
    let Some(architecture) = Architecture::named(target) else {
        return Err(locations.malformed(at, format!("`{target}` is not a known target")));
    };
    let (own, site) = (chip.architecture().number, locations.in_module(at));
    if !architecture.runs_on(chip.architecture()) {
        let cause = format!("a module for `{target}` cannot run on this chip, which is `sm_{own}`");
        return Err(Error::Refused { cause, by: "the driver", site });
    }
    let Some(first) = first_version(target) else {
        return Err(locations.malformed(at, format!("`{target}` is not a known target")));
    };
    if first > module.version {
        let version = module.version;
        let cause = format!("`.version {version}` has no `{target}`: it needs {first} or later");
        return Err(Error::Refused { cause, by: "`ptxas`", site });
    }
    if module.address_bits != 64 {
        return Err(Unsupported { what: "PTX without `.address_size 64`".to_owned(), site }.into());
    }
    Ok(())
}
