"""Faults that well-known CUDA libraries had to mend, each beside its corrected twin."""

import numpy as np
import pytest
from nvrtc import compiled

import tilesim

ROWS = np.arange(256, dtype=np.float32).reshape(8, 32)

pytestmark = [
    pytest.mark.parametrize("seed", range(3)),
    pytest.mark.filterwarnings("ignore::tilesim.KernelWarning"),
]


def kinds(entry, *args, fixed, target="b200", grid=1, block=128, **options):
    architecture = {"h100": "90a", "b200": "100a"}[target]
    ptx = compiled("known_bugs.cu", f"-DFIXED={int(fixed)}", architecture=architecture)
    try:
        run = tilesim.run_ptx(
            ptx, target, entry=entry, grid=grid, block=block, args=args, **options
        )
    except tilesim.KernelError as error:
        return {error.kind}
    return {finding.kind for finding in run.findings}


def judged(*args, **options):
    """The kinds of the faulty kernel's findings. The corrected one runs last, and has none."""
    found = kinds(*args, fixed=False, **options)
    assert kinds(*args, fixed=True, **options) == set()
    return found


def test_a_bulk_copy_over_what_threads_have_read_needs_a_proxy_fence(seed):
    out = np.zeros_like(ROWS)
    found = judged("refill_without_proxy_fence", ROWS, out, target="h100", seed=seed)
    assert found == {"missing-fence"}
    np.testing.assert_array_equal(out, ROWS)


@pytest.mark.parametrize("expected_bytes", [512, 1536])
def test_a_pair_of_blocks_must_expect_the_bytes_of_both(expected_bytes, seed):
    source, out = tilesim.TensorMap(ROWS, (4, 32)), np.zeros_like(ROWS)
    found = judged("wrong_bytes_for_a_pair", source, out, expected_bytes, grid=2, seed=seed)
    assert found & {"deadlock", "race", "barrier-misuse"}
    np.testing.assert_array_equal(out, ROWS)


def test_a_pair_frees_tensor_memory_only_after_both_have_allocated_it(seed):
    found = judged("free_before_the_peer_allocates", grid=2, seed=seed)
    assert found & {"race", "illegal-instruction", "deadlock"}


def test_an_accumulator_is_released_only_after_its_load_is_awaited(seed):
    out = np.zeros(256, np.float32)
    found = judged("release_without_waiting_for_the_load", out, block=160, seed=seed)
    assert found & {"race", "missing-fence"}
    np.testing.assert_array_equal(out, 16)


def test_an_mma_on_what_threads_have_written_needs_a_proxy_fence(seed):
    out = np.zeros(128, np.float32)
    assert judged("mma_without_proxy_fence", out, seed=seed) == {"missing-fence"}
    np.testing.assert_array_equal(out, 16)
