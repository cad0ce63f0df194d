"""A Triton kernel on `cuda` tensors, as a script for a real GPU has it."""

import torch
import triton
import triton.language as tl


@triton.jit
def increment(x: tl.tensor, y: tl.tensor, n: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + 1, at < n)


x = torch.arange(300.0, device="cuda")
y = torch.empty_like(x)
increment[(3,)](x, y, 300, 128)
assert torch.equal(y, x + 1)
