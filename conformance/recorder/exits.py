"""What barriers and warp collectives make of threads that have exited."""

from collections.abc import Iterator

import numpy as np
from snippets import Snippet, blank

DELAY = "nanosleep.u32 1000000; nanosleep.u32 1000000;"


def barrier(roles: str, count: int, name: int = 1, rounds: int = 1, popc: bool = False) -> Snippet:
    """Each letter is a warp, and a capital one starts late.

    `s` waits at the barrier, `a` arrives and exits, and `x` exits. `h` is `s` with half its lanes
    exited. `w` stays alive, at another barrier, until the first warp has passed.
    Those that come to the barrier first set a word. Those that pass it copy these words to `dst`.
    """
    kinds = roles.lower()
    comers = [warp for warp, kind in enumerate(kinds) if kind in "sah"]
    operands, last = f"{name},{count}", f"bar.sync 2,{32 + 32 * kinds.count('w')};"
    wait = f"bar.sync {operands};"
    if popc:
        wait = f"setp.lt.u32 q,lane,5; bar.red.popc.u32 v,{operands},q; st.b32 [x+28],v;"
    copy = "".join(
        f"ld.volatile.shared.b32 v,[tile+{4 * i}]; st.b32 [x+{4 * i}],v;" for i in comers
    )
    ptx = """mad.wide.u32 x,tid,32,dst; mov.u32 u,tile; mad.lo.u32 u,tid,4,u;
st.shared.b32 [u],0; bar.sync 0;
"""
    for warp, (role, kind) in enumerate(zip(roles, kinds, strict=True)):
        mark = f"setp.eq.u32 q,lane,0; @q st.volatile.shared.b32 [tile+{4 * warp}],1;"
        sync = mark + wait * rounds + copy + (last if warp == 0 and "w" in kinds else "")
        body = {
            "s": sync,
            "h": f"setp.ge.u32 q,lane,16; @q exit; {sync}",
            "a": f"{mark} bar.arrive {operands};",
            "x": "",
            "w": last,
        }[kind]
        delay = DELAY if role.isupper() else ""
        ptx += f"setp.ne.u32 p,warp,{warp}; @p bra NOT{warp}; {delay}{body} exit; NOT{warp}:\n"
    label = f"{roles} at {name} for {count}" + " twice" * (rounds > 1) + " popc" * popc
    return Snippet(label, ptx, blank(32 * len(roles), 8), block=32 * len(roles), alone=True)


def barriers() -> Iterator[Snippet]:
    cases = {
        64: "sSx Sx sX Sxxx sXXX Sxw sXw sxS sxxS hS",
        96: "SSx ssX SSxx ssXX sSxx SSxw Sxw sS saS Sax saX Saw saxS sxS hSx",
        128: "SSxx ssXX sSxx SSxw SSx saaS saxS",
    }
    for count, texts in cases.items():
        yield from (barrier(roles, count) for roles in texts.split())
    for roles in ("SSx", "ssX"):
        yield barrier(roles, 96, name=0)
        yield barrier(roles, 96, rounds=2)
        yield barrier(roles, 96, popc=True)


def collectives() -> Iterator[Snippet]:
    """Lanes 16 and up have exited, are in another branch, or never were."""
    start = """mad.wide.u32 x,tid,4,src; ld.b32 v,[x]; mad.wide.u32 x,tid,12,dst; st.b32 [x],v;
setp.ge.u32 p,lane,16;"""
    src = np.arange(100, 132, dtype=np.uint32)
    shuffles = {
        "idx": "idx.b32 u|q,v,20,31",
        "down": "down.b32 u|q,v,8,31",
        "bfly": "bfly.b32 u|q,v,16,31",
        "up": "up.b32 u|q,v,4,0",
    }
    ways = {
        "exited": ("@p exit;", "-1", 32),
        "exited and unnamed": ("@p exit;", "0xffff", 32),
        "absent": ("", "-1", 16),
        "elsewhere": ("@p bra END;", "0xffff", 32),
    }
    for way, (leave, mask, block) in ways.items():
        end = "END: bar.warp.sync -1;" if way == "elsewhere" else ""
        for mode, form in shuffles.items():
            ptx = f"""{start} {leave}
shfl.sync.{form},{mask}; st.b32 [x+4],u; selp.b32 u,1,0,q; st.b32 [x+8],u; {end}"""
            fields = {"block": block, "undefined": mode != "up"}
            yield Snippet(f"shfl.{mode}, {way}", ptx, blank(32, 3), src, **fields)
        for form in (
            "vote.sync.ballot.b32 u,!p",
            "redux.sync.add.u32 u,v",
            "match.any.sync.b32 u,warp",
        ):
            ptx = f"{start} {leave}\n{form},{mask}; st.b32 [x+4],u; {end}"
            yield Snippet(f"{form.split('.')[0]}, {way}", ptx, blank(32, 3), src, block=block)
