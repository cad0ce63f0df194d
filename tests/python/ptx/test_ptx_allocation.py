"""`alloca`, recursion by hand, and `malloc`: their values, bounds and lifetimes."""

import pytest
from ptx_snippets import result

import tilesim

pytestmark = pytest.mark.filterwarnings("error::tilesim.KernelWarning")
TOP = """
    .extern .func (.param .b64 block) malloc(.param .b64 bytes);
    .extern .func free(.param .b64 block);
    .func (.reg .b64 out) escapes() { alloca.u64 out, 8; st.local.u32 [out], 1; ret; }
    .func (.reg .b32 out) triangle(.reg .b32 n) {
        .reg .pred last; .reg .b32 less; .local .b32 kept;
        st.local.u32 [kept], n; mov.b32 out, 0; setp.eq.u32 last, n, 0; @last ret;
        sub.u32 less, n, 1; call (out), triangle, (less);
        ld.local.u32 less, [kept]; add.u32 out, out, less; add.u32 out, out, n; ret;
    }"""


def malloc(block, size):
    return f"""{{ .param .b64 a; .param .b64 b; st.param.b64 [a], {size}; call (b), malloc, (a);
        ld.param.b64 {block}, [b]; }}"""


def free(block):
    return f"{{ .param .b64 a; st.param.b64 [a], {block}; call free, (a); }}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            """alloca.u64 d1, d1; alloca.u64 d2, 4; st.local.u32 [d1+20], 5; st.local.u32 [d2], 6;
            cvta.local.u64 d1, d1; ld.u32 r0, [d1+20]; ld.local.u32 r2, [d2];
            mul.lo.u32 r0, r0, r2""",
            30,
        ),
        ("alloca.u64 d1, 20; alloca.u64 d1, 4, 256; and.b64 d0, d1, 255", 0),
        # Without the restore, these would need 1.5 MiB.
        (
            """again: stacksave.u64 d2; alloca.u64 d1, 65536; st.local.u32 [d1], r0;
            ld.local.u32 r0, [d1]; add.u32 r0, r0, 1; stackrestore.u64 d2;
            setp.lt.u32 p, r0, r1; @p bra again""",
            24,
        ),
        ("mul.lo.u32 r1, r1, 10; call (r0), triangle, (r1)", 240 * 241),
        (
            f"{malloc('d1', 'd1')} st.u32 [d1+20], 9; ld.global.u32 r0, [d1+20]; {free('d1')}",
            9,
        ),
        (f"{malloc('d1', 1)} {malloc('d1', 1)} and.b64 d0, d1, 15", 0),
        (f"{malloc('d0', 9 << 20)} {free('d0')} add.u64 d0, d0, 3", 3),
    ],
)
def test_values(body, expected):
    assert result(body, 24, top=TOP) == expected


@pytest.mark.parametrize(
    ("body", "kind", "told"),
    [
        ("alloca.u64 d1, d1; st.local.u32 [d1+24], 1", "out-of-bounds", "has 24 bytes"),
        ("alloca.u64 d1, 8; alloca.u64 d2, 16; st.local.u8 [d1+-1], 1", "out-of-bounds", "has 8"),
        ("alloca.u64 d1, 8; ld.local.u32 r0, [d1]", "uninitialized", "stack"),
        (
            "stacksave.u64 d2; alloca.u64 d1, 8; stackrestore.u64 d2; st.local.u32 [d1], 1",
            "out-of-bounds",
            "released",
        ),
        ("call (d1), escapes; ld.local.u32 r0, [d1]", "out-of-bounds", "released"),
        ("alloca.u64 d1, 1 << 40; st.local.u32 [d1], 1", "resource-limit", "overflows"),
        ("stackrestore.u64 d1", "illegal-instruction", "restored"),
        (f"{malloc('d1', 24)} st.u32 [d1+24], 1", "out-of-bounds", "has 24 bytes"),
        (f"{malloc('d1', 20)} st.u64 [d1+16], 1", "out-of-bounds", "past the end"),
        (f"{malloc('d1', 24)} st.u32 [d1], 1; ld.u32 r0, [d1+4]", "uninitialized", "heap"),
        (
            f"{malloc('d1', 8)} {free('d1')} {malloc('d2', 8)} st.u32 [d1], 1",
            "out-of-bounds",
            "after it was freed",
        ),
        (f"{malloc('d1', 8)} {free('d1')} {free('d1')} ret", "illegal-instruction", "twice"),
        (
            f"{malloc('d1', 32)} add.u64 d1, d1, 16; {free('d1')} ret",
            "illegal-instruction",
            "no `m",
        ),
    ],
)
def test_mistakes(body, kind, told):
    with pytest.raises(tilesim.KernelError, match=told) as raised:
        result(f"{body}; add.u32 r0, r0, 1", 24, top=TOP)
    assert raised.value.kind == kind


@pytest.mark.parametrize("seed", range(2))
def test_a_block_is_freed_only_when_all_are_done_with_it(seed):
    body = f"""
        .shared .b64 block; mov.u32 r2, %tid.x; setp.ne.u32 p, r2, 0; @p bra made;
        {malloc("d1", 256)} st.shared.u64 [block], d1;
        made: bar.sync 0; ld.shared.u64 d1, [block]; mad.wide.u32 d2, r2, 4, d1; st.u32 [d2], r2;
        BARRIER @p ret; {free("d1")} mov.b32 r0, 1"""
    assert result(body.replace("BARRIER", "bar.sync 0;"), top=TOP, block=64, seed=seed) == 1
    with pytest.raises(tilesim.KernelError) as raised:
        result(body.replace("BARRIER", ""), top=TOP, block=64, seed=seed)
    assert raised.value.kind in ("race", "out-of-bounds")
