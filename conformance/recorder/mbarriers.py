"""Uses of an mbarrier after its life has ended."""

from collections.abc import Iterator

import numpy as np
from snippets import Snippet, blank

ENDS = {
    "valid": "",
    "invalidated": "mbarrier.inval.shared.b64 [bar];",
    "zeroed": "st.volatile.shared.b64 [bar],0;",
    "filled with ones": "st.volatile.shared.b64 [bar],-1;",
    "overwritten with floats": "st.volatile.shared.b64 [bar],0x3f8000003f800000;",
}
USES = {
    "wait": "",
    "arrive": "mbarrier.arrive.shared.b64 _,[bar];",
    "copy": """mbarrier.arrive.expect_tx.shared.b64 _,[bar],16; fence.proxy.async;
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile],[src],16,[bar];""",
    "init and arrive": "mbarrier.init.shared.b64 [bar],1; mbarrier.arrive.shared.b64 _,[bar];",
}
# Whether the phase of each parity is seen complete. The first is polled a bounded number of times.
LOOK = """mov.u32 i,0;
POLL: mbarrier.test_wait.parity.shared.b64 p,[bar],0; @p bra SEEN;
nanosleep.u32 1000; add.u32 i,i,1; setp.lt.u32 q,i,200; @q bra POLL;
SEEN: selp.b32 v,1,0,p; st.b32 [dst],v;
mbarrier.test_wait.parity.shared.b64 p,[bar],1; selp.b32 v,1,0,p; st.b32 [dst+4],v;"""


def lifetimes() -> Iterator[Snippet]:
    for state, end in ENDS.items():
        for use, text in USES.items():
            ptx = f"mbarrier.init.shared.b64 [bar],1; {end}\n{text}\n{LOOK}"
            is_defined = state == ("invalidated" if use.startswith("init") else "valid")
            fields = {"block": 1, "undefined": not is_defined, "alone": True}
            yield Snippet(f"{use}, {state}", ptx, blank(2), np.arange(4, dtype=np.uint32), **fields)
