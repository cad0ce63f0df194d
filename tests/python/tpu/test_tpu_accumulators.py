"""The accumulators of `tpu-7x`'s matrix units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import line_of

import tilesim

A, B = (np.random.default_rng(0).integers(-4, 5, (n, 256)).astype(np.float32) for n in (32, 256))


def run(body, a=A, b=B, target="tpu-7x", steps=1, semantics="arbitrary"):
    """`body(a, b, first, second)` gets two accumulators of MXU 1."""

    def kernel(a_ref, b_ref, out_ref):
        def scope(*accumulators):
            out_ref[...] = body(a_ref[...], b_ref[...], *accumulators)

        pl.run_scoped(scope, *[pltpu.ACC(1)((32, 256), jnp.float32)] * 2)

    with tilesim.emulate(target) as block:
        out = pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((32 * steps, 256), jnp.float32),
            grid=(steps,),
            out_specs=pl.BlockSpec((32, 256), lambda step: (step, 0)),
            compiler_params=pltpu.CompilerParams(dimension_semantics=[semantics]),
        )(a, b)
    return np.asarray(out), block.launches[0].verdict


def fault_of(body, **options):
    with pytest.raises(tilesim.KernelError) as caught:
        run(body, **options)
    return caught.value.finding


def product(a, b, first, _):
    pltpu.matmul_push_rhs(b, 0, 1)
    pltpu.matmul_acc_lhs(first, a, 0)
    return pltpu.matmul_pop(first)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_sums_stay_apart_until_a_pop_clears_them(dtype):
    def body(a, b, first, second):
        pltpu.matmul_push_rhs(b, 0, 1)
        pltpu.matmul_push_rhs(b, 1, 1, transpose=True)
        pltpu.matmul_acc_lhs(first, a, 0)
        pltpu.matmul_acc_lhs(second, a)
        pltpu.matmul_acc_lhs(first, a, 1)
        return pltpu.matmul_pop(first) * 4 + pltpu.matmul_pop(second) + pltpu.matmul_pop(first)

    out, _ = run(body, A.astype(dtype), B.astype(dtype))
    np.testing.assert_array_equal(out, (A @ B + A @ B.T) * 4 + A @ B)


def test_operands_are_rounded_to_bfloat16_and_the_left_one_decides():
    b = B * np.float32(1 + 2**-10)
    np.testing.assert_array_equal(run(product, A.astype(jnp.bfloat16), b)[0], A @ B)
    with pytest.raises(tilesim.Unsupported, match="staging register 0 of MXU 1 as float8"):
        run(product, A.astype(jnp.float8_e5m2))


def test_only_a_sum_that_crosses_a_parallel_axis_is_not_proved():
    def carry(a, b, first, second):
        pltpu.matmul_push_rhs(b, 0, 1)
        before = pltpu.matmul_pop(first)
        pltpu.matmul_acc_lhs(first, a, 0)
        pl.when(pl.program_id(0) == 1)(lambda: (pltpu.matmul_pop(first), None)[1])
        return before

    assert run(product, steps=2, semantics="parallel")[1].deterministic
    out, verdict = run(carry, steps=2)
    np.testing.assert_array_equal(out, np.concatenate([0 * A, A @ B]))
    assert verdict.deterministic
    assert "may keep its state" in str(run(carry, steps=2, semantics="parallel")[1])


def left_in_an_accumulator(a, b, first, second):
    out = product(a, b, first, second)
    pltpu.matmul_acc_lhs(second, a)  # ends with data in the accumulator at address 8 of MXU 1
    return out


def left_staged(a, b, first, second):
    pltpu.matmul_push_rhs(b, 1, 1)  # ends with data in staging register 1 of MXU 1
    return product(a, b, first, second)


def staged_twice(a, b, first, second):
    pltpu.matmul_push_rhs(b, 1, 1)
    pltpu.matmul_push_rhs(b, 1, 1)  # already holds a right operand
    return a


def staged_in_the_other_unit(a, b, first, second):
    pltpu.matmul_push_rhs(b, 0, 0)
    pltpu.matmul_acc_lhs(first, a, 0)  # staging register 0 of MXU 1 does not hold
    return pltpu.matmul_pop(first)


def never_loaded(a, b, first, second):
    pltpu.matmul_acc_lhs(first, a)  # MXU 1 does not hold the data
    return pltpu.matmul_pop(first)


def too_narrow(a, b, first, second):
    pltpu.matmul_push_rhs(b[:128], 0, 1)  # right operand has the shape [128, 256]
    return a


def no_such_unit(a, b, first, second):
    pltpu.matmul_push_rhs(b, 0, 2)  # MXU 2 does not exist
    return a


def through_a_fifo(a, b, first, second):
    pltpu.matmul_push_rhs(b, 0, 0)
    pltpu.matmul_lhs_fifo(a, 0, load_staged_rhs=0)  # have no result FIFO
    return pltpu.matmul_pop_fifo((32, 256), jnp.float32, 0)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (left_in_an_accumulator, "ends with data in the accumulator at address 8 of MXU 1"),
        (left_staged, "ends with data in staging register 1 of MXU 1"),
        (staged_twice, "already holds a right operand"),
        (staged_in_the_other_unit, "staging register 0 of MXU 1 does not hold"),
        (never_loaded, "MXU 1 does not hold the data"),
        (too_narrow, "right operand has the shape [128, 256]"),
        (no_such_unit, "MXU 2 does not exist"),
        (through_a_fifo, "have no result FIFO"),
    ],
)
def test_misuse_is_found_at_its_line(body, problem):
    finding = fault_of(body)
    assert (finding.kind, finding.line) == ("illegal-instruction", line_of(problem, __file__))
    assert problem in finding.message


def test_unwritten_rows_are_followed_through_an_accumulator():
    def body(a, b, first, second, kept_rows):
        def scope(scratch):
            scratch[:16] = a[:16]
            return product(scratch[...], b, first, second)

        out = pl.run_scoped(scope, pltpu.VMEM(a.shape, a.dtype))
        return jnp.where(jax.lax.broadcasted_iota(jnp.int32, out.shape, 0) < kept_rows, out, 0)

    np.testing.assert_array_equal(run(lambda *all: body(*all, 16))[0][:16], A[:16] @ B)
    assert fault_of(lambda *all: body(*all, 17)).kind == "uninitialized"
