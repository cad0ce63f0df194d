"""Formulas in Pallas, whose bits depend on how the compiler rewrites and fuses them."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .inputs import BF16, F16, F32, ordinary, sample


def loop(rounds, body, initial):
    return lax.fori_loop(0, rounds, lambda _, carry: body(carry), initial)


def along(reduced):
    return lax.broadcast_in_dim(reduced, (64, 32), (0,))


NAMES = {
    **{
        name: getattr(jnp, name)
        for name in ["exp", "exp2", "log", "tanh", "sin", "cos", "maximum", "where"]
    },
    **{name: getattr(lax, name) for name in ["sqrt", "rsqrt", "erf"]},
    # JAX 0.12 has another formula for these two.
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "silu": lambda x: x * (1 / (1 + jnp.exp(-x))),
    "gelu": jax.nn.gelu,
    "loop": loop,
    "wide": lambda x: x.astype(F32),
    "like": lambda x, y: x.astype(y.dtype),
    "total": lambda x: along(x.sum(axis=1)),
    "largest": lambda x: along(x.max(axis=1)),
    "along": along,
}


class Operands(dict):
    """Loads each operand where the formula first names it."""

    def __init__(self, load):
        super().__init__(NAMES)
        self.load = load

    def __missing__(self, name):
        if name not in ("x", "y", "z", "w", "n"):
            raise KeyError(name)
        return self.setdefault(name, self.load(name))


def evaluate(formulas, dtype, semantics, approximate, tiled):
    """x, y, z and w are arrays, and n is a 5 that is not a constant."""
    rows = sample(1, (4, 64, 32), dtype, 1) if tiled else ordinary(dtype, 512)

    def body(source, five, out):
        for at, formula in enumerate(formulas):

            def load(name, at=at):
                if name == "n":
                    return five[0]
                row = source.at[at, "xyzw".index(name)]
                if tiled:
                    return plgpu.load(row, layout=plgpu.Layout.WGMMA, optimized=False)
                return row[...]

            scope = Operands(load)
            if "lambda" in formula:
                scope.update({name: load(name) for name in "xyzwn"})
            out[at] = eval(formula, scope, scope).astype(F32)

    parameters = plgpu.CompilerParams(
        lowering_semantics=plgpu.LoweringSemantics[semantics], approx_math=approximate
    )
    out_type = jax.ShapeDtypeStruct((len(formulas), *rows.shape[1:]), F32)
    kernel = plgpu.kernel(body, out_type=out_type, compiler_params=parameters)
    return jax.jit(kernel)(np.stack([rows] * len(formulas)), np.full(4, 5, np.int32))


def drawn(seed, depth, functions):
    """A random formula, in which parts come back."""
    rng, parts = random.Random(seed), []

    def pick(choices):
        return choices[int(rng.random() * len(choices))]

    def part(depth):
        if depth == 0 or rng.random() < 0.1:
            return pick(parts) if parts and rng.random() < 0.25 else pick("xyzw")
        shape = pick(["A+B", "A+B", "A-B", "A*B", "A*B", "A*B", "A*C", "A+C", "C-A", *functions])
        for letter, fill in [("A", depth - 1), ("B", depth - 1), ("C", None)]:
            if letter in shape:
                constant = pick(["0.3", "2", "0.5", "-1.7", "1", "3"])
                shape = shape.replace(letter, constant if fill is None else part(fill))
        parts.append(f"({shape})")
        return parts[-1]

    return f"{part(depth - 1)}{pick('++-')}{part(depth - 1)}"


QUOTIENTS = [
    "x/y",
    "1/x",
    "x/y+z",
    "z-x/y",
    "1/x+y",
    "2/x+y",
    "x/y+z/w",
    "x/y+z/y",
    "x/y+z*w",
    "(x/y+z)*(x/y)",
    "x*y/z+w",
    "x/y/z",
    "-x/y+z",
    "-(x/y)+z",
    "x/(y*z+w)",
    "(x/y+z)*(x/y+w)",
    "like(wide(x)/wide(y),x)",
]
ROUTINES = [
    "exp(x)+y",
    "exp(x)*y+z",
    "y-exp(x)",
    "exp(x)+exp(y)",
    "exp(x)+y*z",
    "exp(x*y)",
    "exp(x*y+z)",
    "exp(-x)",
    "exp(x-y)",
    "(exp(x)+y)*exp(x)",
    "exp2(x)+y",
    "exp2(x*y)",
    "exp2(x*0.3-y)",
    "log(x)+y",
    "log(x*y)",
    "log(x*x+1)*y+z",
    "tanh(x)+y",
    "tanh(x*y)",
    "tanh(x/3)*3",
    "rsqrt(x)+y",
    "rsqrt(x*x+0.3)*y+z",
    "erf(x)+y",
    "erf(x*y)",
    "sin(x)+y",
    "cos(x*y)",
    "sin(x)*cos(x)+y",
    "logistic(x)",
    "logistic(x)+y",
    "x*logistic(x)",
    "x*logistic(1.702*x)*y",
    "x/(1+exp(-x))",
    "gelu(x)",
    "gelu(x)*y+z",
    "silu(x)*y",
    "0.5*x*(1+erf(x*0.70710678))",
    "0.5*x*(1+erf(x/1.41421356))",
    "0.5*x*(1+tanh(0.79788456*(x+0.044715*x*x*x)))",
    "log(1+exp(x))",
    "x*tanh(log(1+exp(x)))",
    "where(x>0,x,exp(x)-1)",
    "(exp(x)-exp(-x))/(exp(x)+exp(-x))",
    "like(gelu(wide(x)),x)",
    "like(silu(wide(x)),x)*y",
    "like(exp(wide(x)),x)+y",
    "sqrt(x)+y",
    "x/sqrt(y*y+0.3)+z",
    "1/sqrt(x)",
]
CONTROL = ["loop(n, lambda c: c/y+x, z)", "loop(n, lambda c: c+x/y, z)"]
ROWS = [
    "total(x)",
    "total(x*x)",
    "total(x*y)",
    "total(x*y+z)",
    "total(x/y)",
    "total(x*0.3)",
    "total(exp(x))",
    "total(x*y)*(x*y)",
    "total(x)/32+y",
    "total(x)/33+y",
    "x-total(x)/33",
    "x/total(y)",
    "x/total(y)+z",
    "exp(x-largest(x))/total(exp(x-largest(x)))",
    "exp(x-largest(x))*(1/total(exp(x-largest(x))))",
    "exp(x*0.3-largest(x*0.3))/total(exp(x*0.3-largest(x*0.3)))",
    "exp2(x*y-largest(x*y))",
    "x-largest(x)-log(total(exp(x-largest(x))))",
    "largest(x)+log(total(exp(x-largest(x))))",
    "x*along(rsqrt((x*x).sum(axis=1)/32+1e-6))*y",
    "x*rsqrt(total(x*x)/33+1e-6)*(1+y)",
    "(x-total(x)/32)*rsqrt(total((x-total(x)/32)**2)/32+1e-5)*y+z",
    "(x-total(x)/33)*rsqrt(total((x-total(x)/33)**2)/33+1e-5)*y+z",
    "(x-total(x)*0.03)*rsqrt(total(x*x)*0.03-(total(x)*0.03)**2+1e-5)",
    "x*(y-total(x*y))",
    "x*along(rsqrt((x*x).mean(axis=1)+1e-6))",
]
FUNCTIONS = ["A/B", "A/C", "C/A", "-A", "exp(A)", "tanh(A)", "logistic(A)", "maximum(A,B)"]
DRAWN = [
    drawn(seed, 3 + seed % 2, FUNCTIONS if seed >= 60 else ["-A"]) for seed in range(0, 140, 3)
]


def two_products(seed):
    """Only one of them can fuse."""
    rng = random.Random(seed)
    pick = lambda choices: choices[int(rng.random() * len(choices))]
    shapes = "A A A exp(A) exp(A-B) exp2(A) tanh(A) logistic(A) (1-logistic(A)) rsqrt(A) log(A) "
    shapes += "sin(A) cos(A) maximum(A,B) (A/B) (A+B) (A*B) 0.3 -0.7"
    factor = lambda: pick(shapes.split()).replace("A", pick("xyzw")).replace("B", pick("xyzw"))
    return f"{factor()}{pick('***/')}{pick('xyzw')}+{pick('xyzw')}{pick('***/')}{factor()}"


PAIRS = [two_products(seed) for seed in range(40)]
PAIRS += [
    "x*cos(z)+y*sin(z)",
    "x*cos(z)-y*sin(z)",
    "logistic(z)*x+(1-logistic(z))*y",
    "x*exp(z-maximum(z,w))+y*exp(w-maximum(z,w))",
    "(1/sqrt(x))*sqrt(x)",
    "1/sqrt(x)+y",
    "y*(1/sqrt(x*x+0.3))",
    "2/sqrt(x)",
    "-1/sqrt(x)",
    "1/rsqrt(x)",
    "0.9*x+0.1*y*y",
    "x-0.1*y/(sqrt(z*z)+0.3)-0.3*x",
]


def suite(formulas, dtype, semantics="Lane", approximate=False, tiled=False):
    run = functools.partial(
        evaluate, dtype=dtype, semantics=semantics, approximate=approximate, tiled=tiled
    )
    return run, {formula: formula for formula in formulas}


WITHOUT_ERF = [formula for formula in ROUTINES if "erf" not in formula]
SUITES = {
    "sums float32": suite(QUOTIENTS + CONTROL, F32),
    "sums float16": suite(QUOTIENTS, F16),
    "routines float32": suite(ROUTINES, F32),
    "routines float32 approximate": suite(WITHOUT_ERF, F32, "Warpgroup", approximate=True),
    "routines bfloat16": suite(ROUTINES[26:], BF16),
    "rows float32": suite(ROWS, F32, tiled=True),
    "rows float32 approximate": suite(ROWS[13:], F32, "Warpgroup", approximate=True, tiled=True),
    "rows bfloat16": suite(ROWS[13:], BF16, tiled=True),
    "pairs float32": suite(PAIRS, F32),
    "drawn float32": suite(DRAWN, F32),
}
