//! What the assembler refuses in any function of a module, whether or not it runs.

use tilesim_isa::Unsupported;
use tilesim_isa::feature::{Architecture, Feature, Suffix};
use tilesim_isa::target::Gpu;

use super::for_each_statement;
use super::sites::Locations;
use crate::Error;
use crate::ptx::{Module, Statement};

/// Every instruction of PTX ISA 9.
const MNEMONICS: &str = "abs activemask add addc alloca and applypriority atom bar barrier bfe bfi bfind bmsk bra \
    brev brkpt brx call clmad clusterlaunchcontrol clz cnot copysign cos cp createpolicy cvt cvta discard div dp2a \
    dp4a elect ex2 exit fabric fence fma fns getctarank griddepcontrol isspacep istypep ld ldmatrix ldu lg2 lop3 mad \
    mad24 madc mapa match max mbarrier membar min mma mov movmatrix mul mul24 multimem nanosleep neg not or pmevent \
    popc prefetch prefetchu prmt rcp red redux rem ret rsqrt sad selp set setmaxnreg setp shf shfl shl shr sin slct \
    sqrt st stackrestore stacksave stmatrix sub subc suld suq sured sust szext tanh tcgen05 tensormap testp tex tld4 \
    trap txq vabsdiff vabsdiff2 vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4 vmin vmin2 vmin4 vote \
    vset vset2 vset4 vshl vshr vsub vsub2 vsub4 wgmma wmma xor";

pub(super) fn check(module: &Module, chip: &Gpu, locations: &mut Locations) -> Result<(), Error> {
    let (target, at) = (&module.target.0, module.target.1);
    let Some(architecture) = Architecture::named(target) else {
        return Err(locations.malformed(at, format!("`{target}` is no target")));
    };
    let own = chip.architecture().number;
    if !architecture.runs_on(chip.architecture()) {
        let cause = format!("a module for `{target}` cannot run on this chip, which is `sm_{own}`");
        return Err(Error::Refused { cause, by: "the driver", site: locations.in_module(at) });
    }
    if module.address_bits != 64 {
        let what = "PTX without `.address_size 64`".to_owned();
        return Err(Unsupported { what, site: locations.in_module(at) }.into());
    }
    let mnemonics: rustc_hash::FxHashSet<_> = MNEMONICS.split_whitespace().collect();
    let mut verdict = Ok(());
    let is_illegal = |opcode: &str| {
        !mnemonics.contains(opcode.split('.').next().unwrap_or_default())
            || Feature::required_by(opcode).is_some_and(|it| !architecture.has(it))
    };
    let first = module.opcodes.iter().filter(|it| is_illegal(it.0)).map(|it| *it.1).min();
    if let Some(body) = first.and_then(|at| module.functions[at].body.as_ref()) {
        let mut source = locations.enter(None);
        for_each_statement(body.statements(), &mut |statement| match statement {
            Statement::Location(location) => source = locations.follow(location).or(source),
            Statement::Instruction(instruction) if verdict.is_ok() => {
                let (mnemonic, opcode) = (instruction.mnemonic(), &instruction.opcode);
                if !mnemonics.contains(mnemonic) {
                    verdict = Err(locations
                        .malformed(instruction.at, format!("PTX has no instruction `{mnemonic}`")));
                }
                let Some(feature) =
                    Feature::required_by(opcode).filter(|&it| !architecture.has(it))
                else {
                    return;
                };
                let needed = match feature.introduced_in().0 {
                    first @ Architecture { suffix: Suffix::Plain, .. } => {
                        format!("`{first}` or later")
                    }
                    first => format!("`{first}`"),
                };
                let site = source.map_or_else(
                    || locations.in_module(instruction.at),
                    |id| locations.sites[id].clone(),
                );
                let cause =
                    format!("`{opcode}` is not supported on `.target {target}`: it needs {needed}");
                verdict = Err(Error::Refused { cause, by: "`ptxas`", site });
            }
            _ => {}
        });
    }
    verdict
}
