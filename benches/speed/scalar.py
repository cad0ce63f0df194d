"""Scalar code as in `curand_init`: each thread jumps a linear generator ahead by its own number.

That takes a product with a matrix of bits for each bit of the number, and a branch for each bit of
the state. `python scalar.py THREADS` prints the seconds, and the warp instructions in one.
"""

import sys

import numpy as np
from timing import best

import tilesim

_WORDS, _DIGITS, _BLOCK = 5, 15, 128
_HEAD = """mov.u32 id,%ctaid.x; mov.u32 t,%tid.x; mad.lo.u32 id,id,128,t;
ld.param.u64 row,[matrices]; ld.param.u64 state,[states]; mad.wide.u32 state,id,20,state;"""
_DIGIT = "and.b32 t,id,1; setp.eq.u32 p,t,0; @p bra NEXT;"
_PRODUCT = "".join(f"mov.u32 s{i},0;" for i in range(_WORDS)) + "mov.u32 word,0;"
_WORD = "mad.wide.u32 at,word,4,state; ld.global.u32 v,[at]; mov.u32 bit,0;"
_BIT = "shr.u32 t,v,bit; and.b32 t,t,1; setp.eq.u32 p,t,0; @p bra SKIP;"
_ROW = "mad.lo.u32 t,word,32,bit; mad.wide.u32 at,t,20,row;" + "".join(
    f"ld.global.u32 t,[at+{4 * i}]; xor.b32 s{i},s{i},t;" for i in range(_WORDS)
)
_BIT_END = "add.u32 bit,bit,1; setp.lt.u32 p,bit,32; @p bra BIT;"
_WORD_END = f"add.u32 word,word,1; setp.lt.u32 p,word,{_WORDS}; @p bra WORD;"
_STORE = "".join(f"st.global.u32 [state+{4 * i}],s{i};" for i in range(_WORDS))
_DIGIT_END = "add.u64 row,row,3200; shr.u32 id,id,1; setp.ne.u32 p,id,0; @p bra DIGIT;"
_MODULE = f""".version 8.7
.target sm_90a
.address_size 64
.entry jump(.param .u64 matrices, .param .u64 states) {{
.reg .pred p; .reg .b32 id,t,v,word,bit,s<{_WORDS}>; .reg .b64 row,state,at;
{_HEAD}
DIGIT: {_DIGIT} {_PRODUCT}
WORD: {_WORD}
BIT: {_BIT} {_ROW}
SKIP: {_BIT_END} {_WORD_END} {_STORE}
NEXT: {_DIGIT_END}
}}"""


def _reference(matrices: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, int]:
    """The final states, and the instructions of warps that reconverge as soon as they can."""

    def count(lanes: np.ndarray, *code: str) -> int:
        return int(lanes.reshape(-1, 32, *lanes.shape[1:]).any(1).sum()) * "".join(code).count(";")

    def unpack(words: np.ndarray) -> np.ndarray:
        return np.unpackbits(words.view(np.uint8), -1, bitorder="little")

    bits, ids = unpack(states), np.arange(len(states))
    total = count(ids >= 0, _HEAD)
    for digit, matrix in enumerate(matrices):
        jumps = (ids >> digit) % 2 == 1
        total += count((ids >> digit != 0) | (digit == 0), _DIGIT, _DIGIT_END)
        total += count(
            jumps, _PRODUCT, _STORE, _WORDS * (_WORD + _WORD_END + 32 * (_BIT + _BIT_END))
        )
        total += count(bits * jumps[:, None], _ROW)
        bits[jumps] = (bits[jumps].astype(np.float32) @ unpack(matrix)) % 2
    return np.packbits(bits, -1, bitorder="little").view(np.uint32), total


def measure(threads: int) -> tuple[float, float]:
    """Seconds with checks on, and warp instructions in a second."""
    random, blocks = np.random.default_rng(0), -(-threads // _BLOCK)
    matrices = random.integers(0, 2**32, (_DIGITS, 32 * _WORDS, _WORDS), np.uint32)
    start = random.integers(0, 2**32, (blocks * _BLOCK, _WORDS), np.uint32)
    expected, instructions = _reference(matrices, start)
    module = tilesim.load_ptx(_MODULE, "h100")

    def launch() -> None:
        states = start.copy()
        module.launch("jump", grid=blocks, block=_BLOCK, args=[matrices, states])
        np.testing.assert_array_equal(states, expected)

    seconds = best(launch)
    return seconds, instructions / seconds


if __name__ == "__main__":
    print("{:.2f} s, {:.3g} a second".format(*measure(int(sys.argv[1]))))
