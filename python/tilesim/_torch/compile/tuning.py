"""Inductor's autotuners run each candidate once, to check it, and find all equally fast."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tilesim._device import Device, noting
from tilesim._timing import stand_in_milliseconds
from tilesim._torch import modes
from tilesim._torch.placement import Patch

_BENCHMARKS = ("benchmark_gpu", "benchmark_gpu_with_cuda_graph")


def benchmarks(module: Any, _: Device) -> Iterator[Patch]:
    def run_once(_: Any, _callable: Callable[[], object], *__: Any, **___: Any) -> float:
        with modes.as_program():
            _callable()
        return stand_in_milliseconds()

    for kind in list(vars(module).values()):
        if isinstance(kind, type) and issubclass(kind, module.Benchmarker):
            for name in vars(kind).keys() & _BENCHMARKS:
                yield mock.patch.object(kind, name, run_once)


def kernels(module: Any, device: Device) -> Iterator[Patch]:
    """The tuner of generated kernels, and of the user's own inside a compiled function."""
    tuner = module.CachingAutotuner
    compile_all, run, bench = tuner._precompile_worker, tuner.run, tuner.bench

    def run_chosen(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.heuristic_type.name == "TEMPLATE":
            # Its config is in its source, and is noted where it is chosen.
            return run(self, *args, **kwargs)
        with noting(lambda: _note(self.launchers[0].config)):
            return run(self, *args, **kwargs)

    def run_candidate(self: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        with noting(lambda: _note(launcher.config)):
            return bench(self, launcher, *args, **kwargs)

    def compile_first(self: Any) -> None:
        """The first that compiles and fits. If none does, the last one's error is raised."""
        for config, is_last in [(one, one is self.configs[-1]) for one in self.configs or ()]:
            self.configs, self.compile_results = [config], []
            unfit = () if is_last else (module.NoTritonConfigsError, module.OutOfResources)
            with contextlib.suppress(*unfit):
                compile_all(self)
                if not is_last:
                    self.compile_results[0].make_launcher()
                return

    yield mock.patch.multiple(tuner, run=run_chosen, bench=run_candidate)
    if device.autotune == "first":
        yield mock.patch.multiple(
            tuner,
            _precompile_worker=compile_first,
            _dynamic_scale_rblock=lambda _: None,
            coordinate_descent_tuning=lambda _, launcher, *__, **___: launcher,
        )


def _note(config: Any) -> str:
    # Triton is there by now, but need not be when Inductor is imported.
    from tilesim._triton.autotuner import note_on

    return note_on(config) or ""


def templates(module: Any, device: Device) -> Iterator[Patch]:
    """The first of equals wins. That must be a kernel, and not PyTorch's operator on the CPU."""
    selector = module.AlgorithmSelectorCache
    select, benchmark = selector.__call__, selector.benchmark_choice

    def run_candidate(choice: Any, *args: Any, **kwargs: Any) -> Any:
        with noting(lambda: f"the autotuner's config is {choice.description}"):
            return benchmark(choice, *args, **kwargs)

    def kernels_first(self: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any) -> Any:
        ours = [one for one in choices if isinstance(one, module.TritonTemplateCaller)]
        others = [one for one in choices if not isinstance(one, module.TritonTemplateCaller)]
        if device.autotune == "first":
            ours = ours[:1]
        return select(self, name, ours + others, *args, **kwargs)

    yield mock.patch.multiple(
        selector, __call__=kernels_first, benchmark_choice=staticmethod(run_candidate)
    )
