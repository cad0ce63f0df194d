"""PyTorch's own operators in half precision and under autocast.

On a GPU, `python operator_probes.py > operator_answers.json` records what they give.
"""

import json

import numpy as np
import torch
import torch.nn.functional as F


def normal(*shape, dtype, seed=0):
    values = np.random.RandomState(seed + len(shape) + sum(shape)).standard_normal(shape)
    return torch.from_numpy(values).to(dtype).cuda()


def gradient(function, *inputs):
    """Of the last input."""
    output = function(*inputs[:-1], inputs[-1].requires_grad_())
    return torch.autograd.grad(
        output, inputs[-1], normal(*output.shape, dtype=output.dtype, seed=1)
    )


def rows(count):
    return torch.arange(1024, device="cuda") % count


def half_precision(dtype):
    def x(*shape):
        return normal(*shape, dtype=dtype)

    tall = x(1024, 8)
    return {
        "layer_norm bias": lambda: gradient(lambda b: F.layer_norm(tall, (8,), x(8), b), x(8)),
        "layer_norm weight": lambda: gradient(lambda w: F.layer_norm(tall, (8,), w), x(8)),
        "layer_norm statistics": lambda: torch.native_layer_norm(x(2, 8), (8,), None, None, 1e-5),
        "batch_norm weight": lambda: gradient(
            lambda w: F.batch_norm(tall, None, None, w, training=True), x(8)
        ),
        "linear bias": lambda: gradient(lambda b: F.linear(tall, x(8, 8), b), x(8)),
        "embedding": lambda: gradient(lambda table: F.embedding(rows(2), table), x(2, 4)),
        "convolution": lambda: gradient(lambda w: F.conv1d(x(4, 2, 256), w), x(2, 2, 2)),
        "sum": lambda: tall.sum(0),
        "mean": lambda: tall.mean(0),
        "var": lambda: tall.var(0),
        "norm": lambda: tall.norm(dim=0),
        "softmax": lambda: tall.softmax(0)[0],
        "log_softmax": lambda: x(1024).log_softmax(0)[:8],
        "cross_entropy": lambda: F.cross_entropy(tall, rows(8)),
        "mv": lambda: tall.T @ x(1024),
        "dot": lambda: x(1024) @ x(1024),
        "mm into float32": lambda: torch.mm(x(2, 16), x(16, 4), out_dtype=torch.float32),
        "plus a number": lambda: x(32) + 0.1,
        "minus a multiple": lambda: x(32).sub_(x(1, 32)[0], alpha=0.1),
        "addcmul": lambda: torch.addcmul(x(32), x(1, 32), x(1, 1, 32), value=0.1),
    }


def under_autocast(dtype):
    wide, narrow = normal(4, 4, dtype=torch.float32), normal(4, 4, dtype=dtype)
    return {
        "linear": lambda: F.linear(wide, wide, wide[0]),
        "matmul": lambda: wide @ narrow,
        "matmul of doubles": lambda: wide.double() @ wide.double(),
        "matmul on the CPU": lambda: wide.cpu() @ wide.cpu(),
        "matmul into out": lambda: torch.mm(wide, wide, out=torch.empty_like(wide)),
        "einsum": lambda: torch.einsum("ij,jk", wide, wide),
        "attention": lambda: F.scaled_dot_product_attention(*[wide[None, None]] * 3),
        "convolution": lambda: F.conv1d(wide[None], wide[..., None]),
        "softmax": lambda: narrow.softmax(0),
        "softmax as told": lambda: narrow.softmax(0, dtype=dtype),
        "sum": lambda: narrow.sum(),
        "mean": lambda: narrow.mean(),
        "norm": lambda: narrow.norm(),
        "power": lambda: narrow**2,
        "layer_norm": lambda: F.layer_norm(narrow, (4,), wide[0]),
        "cross_entropy": lambda: F.cross_entropy(narrow, rows(4)[:4]),
        "gelu": lambda: F.gelu(narrow),
        "dot": lambda: torch.dot(wide[0], narrow[0]),
        "gradient": lambda: gradient(lambda w: F.linear(narrow, w), wide.clone()),
    }


def results(probe):
    value = probe()
    return list(value) if isinstance(value, tuple) else [value]


def answers():
    values, types = {}, {}
    for dtype in (torch.float16, torch.bfloat16):
        for name, probe in half_precision(dtype).items():
            values[f"{name}, {dtype}"] = [
                [str(one.dtype), one.flatten().tolist()] for one in results(probe)
            ]
        with torch.autocast("cuda", dtype):
            for name, probe in under_autocast(dtype).items():
                types[f"{name}, {dtype}"] = [str(one.dtype) for one in results(probe)]
    return {"half precision": values, "autocast": types}


if __name__ == "__main__":
    source = {"chip": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(json.dumps(source | answers()))
