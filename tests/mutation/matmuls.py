"""Removes or weakens each wait, fence and arrival of JAX's GPU matmuls, one at a time.

Prints what the mutants were reported as, and each one that was not. Fails if a mutant that was
not reported gives other bits under some seed.
"""

import collections
import dataclasses
import functools
import re
import sys
import warnings

import jax
import numpy as np
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu as blackwell
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as hopper

import tilesim
from tilesim._jax.kernels import Kernels
from tilesim._jax.world import Share

SEEDS = range(4)
# A mutant counts only if it adds a finding to those that the matmul has as it is.
OPTIONS = {"h100": {}, "b200": {"resident_clusters": 1, "checks": "warn"}}
OPERATION = re.compile(
    r'"(gpu\.barrier|nvvm\.(?:mbarrier\.(?:try_wait|arrive)|(?:tcgen05\.)?fence|'
    r"cp\.async\.bulk\.(?:wait|commit)))[\w.]*\"|intrin = \"llvm\.nvvm\.(tcgen05\.commit)"
)
ASSEMBLY = re.compile(
    r'(?<=asm_string = ")(?:@\$\d+ )?(bar\.sync|barrier\.cluster\.\w+|fence\.\w+|mbarrier\.arrive|'
    r'[\w.]*(?:wait|commit)_group|wgmma\.fence|tcgen05\.(?:wait|commit))[^"]*'
)
PENDING = re.compile(r"(?:wait_group\"\(\) <\{group = |wait_group\.sync\.aligned )(\d+)")


def matmuls():
    config = hopper.TuningConfig(64, 128, 64, 2, epi_tile_m=64, epi_tile_n=32)
    # Enough tiles and steps that every block uses each of its buffers again.
    yield "hopper", "h100", (2304, 2048, 192), lambda a, b: hopper.matmul(a, b, None, config)
    for name, collective in [("blackwell", False), ("collective", True)]:
        tuning = blackwell.TuningConfig(128, 128, 64, 2, collective, epilogue_tile_n=32)
        yield (
            name,
            "b200",
            (1024, 768, 192),
            lambda a, b, t=tuning: blackwell.matmul_kernel(a, b, t),
        )


def mutations(lines):
    """What is done to which line, and the line that results."""
    for number, line in enumerate(lines):
        if match := OPERATION.search(line):
            yield f"remove {match[1] or match[2]}", number, ""
        elif match := ASSEMBLY.search(line):
            yield f"remove {match[1]}", number, line.replace(match[0], "")
        if match := PENDING.search(line):
            weaker = line[: match.start(1)] + str(int(match[1]) + 1) + line[match.end(1) :]
            yield "leave one more group pending", number, weaker


def identity(finding):
    return finding.kind, finding.line, finding.other and finding.other.line


def outcome(target, launch, inputs, known, lines, seed=0):
    """The kind of the first new finding if there is one, and otherwise the result's bytes."""
    outputs = [np.zeros(array.shape, array.dtype) for array in launch.outputs]
    buffers = [[memoryview(x).cast("B") for x in xs] for xs in (inputs, outputs)]
    try:
        with tilesim.emulate(target, seed=seed, **OPTIONS[target]) as run:
            mutant = dataclasses.replace(launch, module="\n".join(lines))
            Kernels(run._device).prepare(mutant)(None, Share(*buffers))
    except tilesim.KernelError as error:
        return error.kind
    new = [found.kind for found in run.findings if identity(found) not in known]
    return new[0] if new else outputs[0].tobytes()


def mutate(name, target, shape, matmul):
    (m, n, k), rng = shape, np.random.default_rng(0)
    inputs = [rng.standard_normal(size).astype(np.float16) for size in [(m, k), (k, n)]]
    with tilesim.emulate(target, **OPTIONS[target]) as run:
        expected = np.asarray(jax.jit(matmul)(*inputs)).tobytes()
    (launch,) = run.launches
    lines = launch.module.splitlines()
    known = {identity(found) for found in run.findings}
    attempt = functools.partial(outcome, target, launch, inputs, known)
    assert attempt(lines) == expected

    def changed(lines, number, line):
        return [*lines[:number], line, *lines[number + 1 :]]

    kinds, survivors, wrong = collections.Counter(), [], 0
    for what, number, line in mutations(lines):
        first = attempt(changed(lines, number, line))
        kinds[first if isinstance(first, str) else "unreported"] += 1
        if isinstance(first, bytes):
            survivors.append((what, number, line))
            wrong += first != expected
    print(name, dict(kinds))

    # An operation is often one of two that do the same job. Then removing both must be reported.
    for what, number, line in survivors:
        together = attempt(changed(lines, number, line))
        if isinstance(together, bytes):
            lines = changed(lines, number, line)
        verdict = "still unreported" if isinstance(together, bytes) else together
        print(f"  module line {number + 1}: {what}; with those above: {verdict}")
    return wrong + sum(attempt(lines, seed) != expected for seed in SEEDS)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore", tilesim.KernelWarning)
    chosen = [case for case in matmuls() if case[0] in sys.argv[1:] or not sys.argv[1:]]
    sys.exit(sum(mutate(*case) for case in chosen) > 0)
