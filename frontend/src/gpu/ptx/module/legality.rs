//! What the assembler refuses in any function of a module, whether or not it runs.

use tilesim_isa::Unsupported;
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

#[derive(Clone, Copy)]
enum Needs {
    From(u32),
    /// Also a target with a suffix, such as `sm_90a`.
    SpecificFrom(u32),
    Hopper,
}

/// Each row is a mnemonic, some of its modifiers, and the targets that have that form.
const NEEDS: [(&str, &[&str], Needs); 37] = {
    use Needs::*;
    [
        ("wgmma", &[], Hopper),
        ("tcgen05", &[], SpecificFrom(100)),
        ("setmaxnreg", &[], SpecificFrom(90)),
        ("tensormap", &["replace"], SpecificFrom(90)),
        ("tensormap", &[], From(90)),
        ("clusterlaunchcontrol", &[], From(100)),
        ("cp", &["cta_group::1"], SpecificFrom(100)),
        ("cp", &["cta_group::2"], SpecificFrom(100)),
        ("cp", &["tile::gather4"], From(100)),
        ("cp", &["tile::scatter4"], SpecificFrom(100)),
        ("cp", &["bulk"], From(90)),
        ("cp", &[], From(80)),
        ("mbarrier", &["try_wait"], From(90)),
        ("mbarrier", &["expect_tx"], From(90)),
        ("mbarrier", &["complete_tx"], From(90)),
        ("mbarrier", &[], From(80)),
        ("barrier", &["cluster"], From(90)),
        ("fence", &["proxy", "async"], From(90)),
        ("elect", &[], From(90)),
        ("mapa", &[], From(90)),
        ("getctarank", &[], From(90)),
        ("griddepcontrol", &[], From(90)),
        ("multimem", &[], From(90)),
        ("st", &["async"], From(90)),
        ("red", &["async"], From(90)),
        ("st", &["bulk"], From(100)),
        ("stmatrix", &["b8"], SpecificFrom(100)),
        ("stmatrix", &[], From(90)),
        ("ldmatrix", &["b8"], SpecificFrom(100)),
        ("redux", &["f32"], SpecificFrom(100)),
        ("redux", &[], From(80)),
        ("cvt", &["e2m1x2"], SpecificFrom(100)),
        ("cvt", &["ue8m0x2"], SpecificFrom(100)),
        ("add", &["f32x2"], From(100)),
        ("sub", &["f32x2"], From(100)),
        ("mul", &["f32x2"], From(100)),
        ("fma", &["f32x2"], From(100)),
    ]
};

/// The number in a target such as `sm_90a`, and whether a letter follows.
pub(super) fn architecture(module: &Module) -> Option<(u32, bool)> {
    let name = module.target.0.strip_prefix("sm_")?;
    let number = name.strip_suffix(['a', 'f']).unwrap_or(name);
    Some((number.parse().ok()?, number != name))
}

pub(super) fn check(module: &Module, chip: &Gpu, locations: &mut Locations) -> Result<(), Error> {
    let (target, at) = (&module.target.0, module.target.1);
    let Some((number, is_specific)) = architecture(module) else {
        return Err(locations.malformed(at, format!("`{target}` is no target")));
    };
    let own = 10 * chip.compute_capability.0 + chip.compute_capability.1;
    if number > own || (is_specific && number != own) {
        let cause = format!("a module for `{target}` cannot run on this chip, which is `sm_{own}`");
        return Err(Error::Refused { cause, by: "the driver", site: locations.in_module(at) });
    }
    if module.address_bits != 64 {
        let what = "PTX without `.address_size 64`".to_owned();
        return Err(Unsupported { what, site: locations.in_module(at) }.into());
    }
    let mnemonics: rustc_hash::FxHashSet<_> = MNEMONICS.split_whitespace().collect();
    let mut verdict = Ok(());
    for body in module.functions.iter().filter_map(|function| function.body.as_ref()) {
        let mut source = None;
        for_each_statement(body, &mut |statement| match statement {
            Statement::Location(own, outer) => source = locations.follow(*own, *outer).or(source),
            Statement::Instruction(instruction) if verdict.is_ok() => {
                let (mnemonic, opcode) = (instruction.mnemonic(), &instruction.opcode);
                if !mnemonics.contains(mnemonic) {
                    verdict = Err(locations
                        .malformed(instruction.at, format!("PTX has no instruction `{mnemonic}`")));
                }
                let has = |modifier: &&str| opcode.split('.').any(|part| part == *modifier);
                let needed = match NEEDS
                    .iter()
                    .find(|row| row.0 == mnemonic && row.1.iter().all(has))
                    .map(|row| row.2)
                {
                    Some(Needs::From(least)) if number < least => format!("`sm_{least}` or later"),
                    Some(Needs::SpecificFrom(least)) if number < least || !is_specific => {
                        format!("`sm_{least}a`")
                    }
                    Some(Needs::Hopper) if (number, is_specific) != (90, true) => {
                        "`sm_90a`".to_owned()
                    }
                    _ => return,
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
