//! Holds the table of legal forms to the answers of `ptxas`, which the recorder `legality.py` records.

use std::collections::HashMap;
use std::io::read_to_string;

use tilesim_frontend::legality::{Reason, illegal_instructions};

/// The rest are mostly odd operands, which the lowering judges.
const SHARE_REFUSED: f64 = 0.99;

#[test]
fn the_table_refuses_what_ptxas_refuses_and_nothing_else() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../conformance/golden/ptxas/forms.zip");
    let mut archive = zip::ZipArchive::new(std::fs::File::open(path).unwrap()).unwrap();
    let [module, platforms, forms] = ["module.ptx", "platforms.txt", "forms.tsv"]
        .map(|name| read_to_string(archive.by_name(name).unwrap()).unwrap());
    let forms: Vec<_> = forms.lines().map(|line| line.split_once('\t').unwrap()).collect();
    let first_line = 1 + module.lines().position(|line| line == "FORMS").unwrap();
    let (mut wrongly_refused, mut missed, mut illegal) = (Vec::new(), Vec::new(), 0);
    for (column, platform) in platforms.lines().enumerate() {
        let (target, version) = platform.split_once(' ').unwrap();
        let answers = forms.iter().map(|(answers, form)| (answers.as_bytes()[column], *form));
        let (answers, asked): (Vec<_>, Vec<_>) = answers.filter(|it| it.0 != b'.').unzip();
        let text = module.replace("VERSION", version).replace("TARGET", target);
        let refusals = illegal_instructions(&text.replace("FORMS", &asked.join("\n"))).unwrap();
        let refusals: HashMap<usize, Reason> = refusals.into_iter().collect();
        for (line, (answer, form)) in (first_line..).zip(answers.into_iter().zip(asked)) {
            illegal += usize::from(answer == b'n');
            match (answer, refusals.get(&line)) {
                (b'y', Some(reason)) => {
                    wrongly_refused.push(format!("{form}\t{platform}\t{reason:?}"))
                }
                (b'n', None) => missed.push(format!("{platform}\t{form}")),
                _ => {}
            }
        }
    }
    wrongly_refused.sort();
    wrongly_refused.dedup_by(|a, b| a.split('\t').next() == b.split('\t').next());
    let first =
        |all: &[String]| format!("{}, such as\n{}", all.len(), all[..all.len().min(20)].join("\n"));
    assert!(wrongly_refused.is_empty(), "refused, but legal: {}", first(&wrongly_refused));
    let share = 1.0 - missed.len() as f64 / illegal as f64;
    println!("{} forms; {} of {illegal} refusals are missed", forms.len(), missed.len());
    assert!(share >= SHARE_REFUSED, "taken, but illegal: {}", first(&missed));
}

fn refusals(version: &str, target: &str, body: &str) -> Vec<String> {
    let module = format!(
        ".version {version}\n.target {target}\n.address_size 64\n.global .b32 g[4];
        .func (.reg .b32 y) twice(.reg .b32 x) {{ add.s32 y, x, x; ret; }}
        .entry k(.param .u64 a) {{
        .reg .pred p; .reg .b16 h; .reg .b32 r<4>; .reg .f32 f; .reg .b64 d; {body} }}"
    );
    let text = |(_, Reason::Malformed(cause) | Reason::Lacked(cause))| cause;
    illegal_instructions(&module).unwrap().into_iter().map(text).collect()
}

#[test]
fn a_refusal_says_what_is_wrong() {
    for (body, cause) in [
        ("frobnicate r0;", "PTX has no instruction `frobnicate`"),
        ("mbarrier.frobnicate;", "`mbarrier` must be followed by `.arrive`, "),
        ("add.foo.f32 f, f, f;", "`add` takes no `.foo`"),
        ("mul.s32.lo r0, r0, r0;", "`.lo` must come right after `mul`"),
        ("cvt.f16.f32 h, f;", "with `.f16.f32` it needs `.rn`, `.rz`, `.rm` or `.rp`"),
        ("add.sat.f64 d, d, d;", "with `.f64` it takes no `.sat`"),
        ("add.rn.rz.f32 f, f, f;", "cannot have both `.rn` and `.rz`"),
        ("add.ftz.ftz.f32 f, f, f;", "`.ftz` is there twice"),
        ("abs.u32 r0, r0;", "`abs` takes no `.u32`"),
        ("ld.shared.L2::cache_hint.b32 r0, [r1], d;", "`.L2::cache_hint` excludes `.shared`"),
        ("add.s32 r0, r0;", "it takes 3 operands, not 2"),
        (
            "add.s32 r0, r0, f;",
            "an integer or a register of `.b32`, `.u32` or `.s32`, but is `f` of `.f32`",
        ),
        ("add.s32 r0, r0, %tid.x;", "but is the special register `%tid.x`"),
        ("add.s32 r4, r0, r0;", "register `r4` is not declared"),
        ("{ .reg .b32 t; } mov.b32 r0, t;", "register `t` is not declared"),
        ("{ .reg .b64 r0; add.s32 r0, r1, r1; }", "operand 1 must be"),
        ("bra nowhere;", "label `nowhere` is not defined"),
        ("@r0 ret;", "its guard must be a register of `.pred`"),
        ("ld.shared.b32 r0, [g];", "an address in `.shared`"),
        ("ld.global.b32 r0, [r1];", "of 64 bits"),
        ("bar.sync 16;", "an integer from 0 to 15, but is 16"),
        ("add.f32x2 d, d, d;", "not supported on `.target sm_90a`: it needs `sm_100` or later"),
        ("min.f32 f, f, f, f;", "it needs `sm_100` or later"),
        ("mov.u32 r0, %aggr_smem_size;", "not supported in `.version 8.0`: it needs 8.1 or later"),
        ("vote.all.pred p, p;", "it needs `.sync`"),
    ] {
        let found = refusals("8.0", "sm_90a", body);
        assert!(matches!(&found[..], [only] if only.contains(cause)), "{body} {found:?}");
    }
}

#[test]
fn names_are_found_in_every_scope() {
    let body = "bra on; { .reg .b64 r0; mov.u64 r0, g; ld.global.b32 r1, [r0+4]; bra on; } on:
        ld.param.u64 d, [a]; mov.u64 d, twice; ld.global.b32 r0, g[1]; call (r0), twice, (r1);
        { .reg .v2 .b32 v; ld.global.v2.b32 v, [g]; mov.b32 r0, v.y; }";
    assert_eq!(refusals("8.0", "sm_90a", body), [""; 0]);
}

#[test]
fn a_later_version_may_have_any_form_but_not_on_any_target() {
    assert_eq!(refusals("9.9", "sm_90a", "frobnicate r0; add.sat.f64 d, d, d;"), [""; 0]);
    assert_eq!(refusals("9.9", "sm_90", "wgmma.fence.sync.aligned;").len(), 1);
}

#[test]
fn no_opcode_is_too_long() {
    let body = format!("add{}.f32 f, f, f; {}x;", ".sat".repeat(100), "cp.".repeat(100));
    assert_eq!(refusals("8.0", "sm_90a", &body).len(), 2);
}
