"""Runs a few lines of PTX on one cell of memory."""

import numpy as np

import tilesim


def module(body, top="", directives=""):
    return f"""
        .version 8.7
        .target sm_90a
        .address_size 64
        {top}
        .entry k(.param .u64 cell) {directives} {{
            .reg .b32 r<4>; .reg .b64 d<4>; .reg .pred p;
            ld.param.u64 d3, [cell]; ld.global.u64 d1, [d3]; ld.global.u64 d2, [d3+8];
            cvt.u32.u64 r1, d1; mov.b32 r0, 0; mov.b64 d0, 0;
            {body};
            cvt.u64.u32 d1, r0; or.b64 d0, d0, d1; st.global.u64 [d3+16], d0;
        }}"""


def result(body, *inputs, top="", directives="", grid=1, block=1, **options):
    """`r0` or `d0` afterwards. The inputs are in `d1` and `d2`, and the first also in `r1`."""
    cell = np.array([*inputs, 0, 0, 0][:3], np.uint64)
    text = module(body, top, directives)
    tilesim.run_ptx(text, "h100", entry="k", grid=grid, block=block, args=[cell], **options)
    return int(cell[2])


def bits(value):
    return int(np.float64(value).view(np.uint64))
