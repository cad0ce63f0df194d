//! Kernels that depend on the schedule in ways that the generator cannot draw. None may be proved.

use tilesim::{Buffers, Error, Kernel, Launch, Options, Param, PtxCall, Report};
use tilesim_emulator::EXPLORING_SEEDS;

use crate::kernel::Ptx;

const LOAD: &str = "ld.acquire.gpu.global";
const STORE: &str = "st.release.gpu.global";
const RED: &str = "red.release.gpu.global";
const KEEP: &str = "st.global.u32 [OUTPUT+64], %r0;";

/// Whether any seed proves `text`, either in a whole module or inline in Mosaic's.
fn provers(text: &str, blocks: u32, threads: u32) -> Vec<&'static str> {
    let module = format!(
        ".version 8.7\n.target sm_90a\n.address_size 64
        .visible .entry kernel(.param .u64 out) {{
        .shared .align 16 .b8 cells[512]; .reg .b32 SHARED, %r<16>; .reg .pred %p<4>; .reg .b64 OUTPUT, %d<4>;
        ld.param.u64 OUTPUT, [out]; mov.u32 SHARED, cells;\n{}\nret;\n}}",
        text.replace("THREAD", "%tid.x")
    );
    let params = vec![Param::buffer("out", "uint32".parse().unwrap(), &[64])];
    let call = PtxCall::new("kernel", &[blocks], &[threads], params);
    let kernel = Kernel::lower(Launch::of_ptx("h100".parse().unwrap(), module, call)).unwrap();
    let mut inline = Ptx::new(&[text]).blocks(blocks, 1).threads(threads).strict();
    let mut provers = Vec::new();
    for seed in (0..4).chain(EXPLORING_SEEDS.take(4)) {
        inline.options.seed = seed;
        inline.options.step_limit = 100_000.try_into().ok();
        let (options, [mut whole, mut part]): (&Options, [Report; 2]) =
            (&inline.options, Default::default());
        let mut out = [0; 256];
        let buffers = Buffers { inputs: vec![], outputs: vec![&mut out] };
        for end in [kernel.run(buffers, options, &mut whole), inline.run_into(&mut part).map(drop)]
        {
            assert!(matches!(end, Ok(()) | Err(Error::Finding(_))), "{end:?}");
        }
        for (name, report) in [("a module", whole), ("Mosaic", part)] {
            if report.verdict.is_some_and(|it| it.deterministic) && !provers.contains(&name) {
                provers.push(name);
            }
        }
    }
    provers
}

/// Each text is run by the first lane of the warp or the block that `number` counts.
fn branches(texts: &[&str], number: &str) -> String {
    let branch =
        |(at, text)| format!("setp.ne.u32 %p3, %r15, {at}; @%p3 bra skip{at}; {text} skip{at}:");
    format!(
        "mov.u32 %r0, 0; mov.u32 %r14, THREAD; and.b32 %r13, %r14, 31; setp.ne.u32 %p3, %r13, 0; @%p3 bra end; {number} {} end:",
        String::from_iter(texts.iter().enumerate().map(branch))
    )
}

fn provers_of_threads(texts: &[&str]) -> Vec<&'static str> {
    let count = texts.len() as u32;
    let of_warps = provers(&branches(texts, "shr.u32 %r15, %r14, 5;"), 1, 32 * count);
    [of_warps, provers(&branches(texts, "mov.u32 %r15, %ctaid.x;"), count, 32)].concat()
}

fn poll(load: &str, goes_on: &str) -> String {
    format!("again: {LOAD}.{load}; setp.{goes_on}; @%p0 bra again;")
}

#[test]
fn the_harness_proves_a_plain_message() {
    let (set, wait) =
        (format!("{STORE}.u32 [OUTPUT], 1;"), poll("u32 %r0, [OUTPUT]", "eq.u32 %p0, %r0, 0"));
    assert_eq!(provers_of_threads(&[&set, &(wait + KEEP)]).len(), 4);
}

#[test]
fn no_poll_or_atomic_that_depends_on_the_order_is_proved() {
    let (set, until_set) =
        (format!("{STORE}.u32 [OUTPUT], 1;"), poll("u32 %r0, [OUTPUT]", "eq.u32 %p0, %r0, 0"));
    let cases: &[(&str, &[&str])] = &[
        ("a signed byte", &[
            &format!("{STORE}.u8 [OUTPUT], 128; {STORE}.u8 [OUTPUT], 1;"),
            &format!("again: {LOAD}.s8 %r0, [OUTPUT]; setp.lt.s32 %p0, %r0, 0; setp.eq.or.s32 %p0, %r0, 1, %p0; @!%p0 bra again; {KEEP}"),
        ]),
        ("the high half of a word", &[
            &format!("{STORE}.u64 [OUTPUT], 0x100000000; {STORE}.u64 [OUTPUT], 0x200000000;"),
            &(poll("u32 %r0, [OUTPUT+4]", "eq.u32 %p0, %r0, 0") + KEEP),
        ]),
        ("an element of a vector", &[
            &format!("mov.u32 %r1, 1; {STORE}.v2.u32 [OUTPUT], {{%r0, %r1}}; {STORE}.u32 [OUTPUT+4], 2;"),
            &(poll("u32 %r0, [OUTPUT+4]", "eq.u32 %p0, %r0, 0") + KEEP),
        ]),
        ("a wide poll", &[
            &format!("{STORE}.u64 [OUTPUT], 0x100000000; {STORE}.u64 [OUTPUT], 1;"),
            &(poll("u64 %d0, [OUTPUT]", "eq.u64 %p0, %d0, 0") + "st.global.u64 [OUTPUT+64], %d0;"),
        ]),
        ("the value before the last", &[
            &set,
            &format!("mov.u32 %r1, 7; again: mov.u32 %r0, %r1; {LOAD}.u32 %r1, [OUTPUT]; setp.eq.u32 %p0, %r1, 0; @%p0 bra again; {KEEP}"),
        ]),
        ("a note that a try has failed", &[
            &set,
            &format!("again: {LOAD}.u32 %r1, [OUTPUT]; setp.eq.u32 %p0, %r1, 0; @%p0 mov.u32 %r0, 1; @%p0 bra again; {KEEP}"),
        ]),
        ("a poll that moves on to another word", &[
            &format!("{set} {STORE}.u32 [OUTPUT+4], 2;"),
            &format!("mov.u64 %d0, OUTPUT; again: {LOAD}.u32 %r0, [%d0]; add.u64 %d0, OUTPUT, 4; setp.eq.u32 %p0, %r0, 0; @%p0 bra again; {KEEP}"),
        ]),
        ("either of two words", &[
            &set,
            &format!("{STORE}.u32 [OUTPUT+4], 2;"),
            &format!("again: {LOAD}.u32 %r0, [OUTPUT]; setp.ne.u32 %p0, %r0, 0; @%p0 bra done;
                {LOAD}.u32 %r0, [OUTPUT+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again; done: {KEEP}"),
        ]),
        ("a sum that can step over its goal", &[
            &format!("{RED}.add.u32 [OUTPUT], 1;"),
            &format!("{RED}.add.u32 [OUTPUT], 2;"),
            &(poll("u32 %r0, [OUTPUT]", "lt.u32 %p0, %r0, 2") + KEEP),
        ]),
        ("a flag that is toggled", &[
            &format!("{RED}.xor.b32 [OUTPUT], 1; {RED}.xor.b32 [OUTPUT], 1; {RED}.xor.b32 [OUTPUT], 3;"),
            &(until_set.clone() + KEEP),
        ]),
        ("adds of two widths", &[
            &format!("{RED}.add.u64 [OUTPUT], 0xffffffff;"),
            &format!("{RED}.add.u32 [OUTPUT], 1;"),
        ]),
        ("maxima of two signs", &[&format!("{RED}.max.s32 [OUTPUT], 1;"), &format!("{RED}.max.u32 [OUTPUT], -1;")]),
        ("increments that wrap", &[&format!("{RED}.inc.u32 [OUTPUT], 0;"), &format!("{RED}.inc.u32 [OUTPUT], 5;")]),
        ("half floats", &[
            "mov.b32 %r1, 0x68006800; red.global.add.noftz.f16x2 [OUTPUT], %r1;",
            "mov.b32 %r1, 0x3c003c00; red.global.add.noftz.f16x2 [OUTPUT], %r1; red.global.add.noftz.f16x2 [OUTPUT], %r1;",
        ]),
        ("a result that only picks a trap", &[
            "atom.global.add.u32 %r0, [OUTPUT], 1; setp.ne.u32 %p0, %r0, 0; @%p0 trap;",
            "red.global.add.u32 [OUTPUT], 1;",
        ]),
        ("an acquire whose value is not looked at", &[
            &format!("st.global.u32 [OUTPUT+8], 9; {set}"),
            &format!("{LOAD}.u32 %r1, [OUTPUT]; ld.global.u32 %r0, [OUTPUT+8]; {KEEP}"),
        ]),
        ("a fence after a failed try", &[
            &format!("st.global.u32 [OUTPUT+8], 9; {STORE}.u32 [OUTPUT], 1;"),
            &format!("again: fence.acq_rel.gpu; ld.relaxed.gpu.global.u32 %r0, [OUTPUT]; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;
                ld.global.u32 %r0, [OUTPUT+8]; {KEEP}"),
        ]),
        ("a fence that only a failed try reaches", &[
            &format!("st.global.u32 [OUTPUT+8], 9; {STORE}.u32 [OUTPUT+4], 1;"),
            &format!("{STORE}.u32 [OUTPUT], 1;"),
            &format!("first: ld.relaxed.gpu.global.u32 %r0, [OUTPUT+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra first;
                again: ld.relaxed.gpu.global.u32 %r0, [OUTPUT]; setp.ne.u32 %p0, %r0, 0; @%p0 bra done; fence.acq_rel.gpu; bra again;
                done: ld.global.u32 %r0, [OUTPUT+8]; {KEEP}"),
        ]),
        ("a release fence that only a failed try reaches", &[
            "st.global.u32 [OUTPUT+8], 9;
                again: ld.relaxed.gpu.global.u32 %r0, [OUTPUT]; setp.ne.u32 %p0, %r0, 0; @%p0 bra done; fence.acq_rel.gpu; bra again;
                done: st.relaxed.gpu.global.u32 [OUTPUT+4], 1;",
            &set,
            &format!("later: {LOAD}.u32 %r0, [OUTPUT+4]; setp.eq.u32 %p0, %r0, 0; @%p0 bra later; ld.global.u32 %r0, [OUTPUT+8]; {KEEP}"),
        ]),
        ("a release by a failed try", &[
            "st.global.u32 [OUTPUT+8], 9;
                again: atom.acq_rel.gpu.global.add.u32 %r0, [OUTPUT], 0; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;",
            &format!("{RED}.add.u32 [OUTPUT], 1;"),
            &format!("later: {LOAD}.u32 %r0, [OUTPUT]; setp.eq.u32 %p0, %r0, 0; @%p0 bra later; ld.global.u32 %r0, [OUTPUT+8]; {KEEP}"),
        ]),
        ("a release by a try that changes nothing", &[
            &format!("{set} {STORE}.u32 [OUTPUT+4], 1;"),
            "st.global.u32 [OUTPUT+8], 9;
                again: atom.acq_rel.gpu.global.add.u32 %r0, [OUTPUT], 0; setp.eq.u32 %p0, %r0, 0; @%p0 bra again;",
            &format!("later: {LOAD}.u32 %r0, [OUTPUT]; setp.eq.u32 %p0, %r0, 0; @%p0 bra later; ld.global.u32 %r0, [OUTPUT+8]; {KEEP}"),
        ]),
    ];
    let proved = cases.iter().map(|(name, texts)| (name, provers_of_threads(texts)));
    assert_eq!(Vec::from_iter(proved.filter(|it| !it.1.is_empty())), []);
}

#[test]
fn nothing_that_depends_on_the_order_of_lanes_or_on_a_barriers_count_is_proved() {
    let own = "mov.u32 %r1, THREAD; mad.wide.u32 %d0, %r1, 4, OUTPUT;";
    let cases = [
        (
            "floats",
            32,
            "add.u32 %r1, %r1, 1; cvt.rn.f32.u32 %r1, %r1; rcp.rn.f32 %r1, %r1; red.global.add.f32 [OUTPUT], %r1;",
        ),
        ("exchanges", 32, "atom.global.exch.b32 %r0, [OUTPUT], %r1;"),
        ("strong stores", 32, "st.relaxed.gpu.global.u32 [OUTPUT], %r1;"),
        (
            "strong stores to shared memory",
            32,
            "st.volatile.shared.u32 [SHARED], %r1; bar.sync 0; ld.shared.u32 %r0, [SHARED]; st.global.u32 [%d0], %r0;",
        ),
        (
            "tickets",
            32,
            "st.shared.u32 [SHARED], 0; bar.sync 0; atom.shared.add.u32 %r0, [SHARED], 1; st.global.u32 [%d0], %r0;",
        ),
        (
            "a count of 0, which waits for a warp to exit",
            96,
            "shr.u32 %r2, %r1, 5; setp.eq.u32 %p0, %r2, 0; @%p0 bra end; sub.u32 %r2, %r2, 1; shl.b32 %r2, %r2, 6; barrier.sync 1, %r2; end:",
        ),
    ];
    let proved =
        cases.map(|(name, threads, text)| (name, provers(&format!("{own} {text}"), 1, threads)));
    assert_eq!(
        Vec::from_iter(proved.iter().filter(|it| !it.1.is_empty())),
        Vec::<&(_, Vec<_>)>::new()
    );
}
