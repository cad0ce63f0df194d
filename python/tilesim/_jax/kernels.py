"""Lowers each kernel that JAX hands over, once, and runs it when XLA calls back."""

import dataclasses
import functools
import json
from collections.abc import Sequence

from tilesim import _native
from tilesim._device import Device
from tilesim._findings import KernelError, unsupported
from tilesim._jax.refusals import refusal
from tilesim._jax.world import Execute, Place, Share, World
from tilesim._launch import Kept, Launch


class Kernels:
    def __init__(self, device: Device) -> None:
        self.world = World()
        self._device = device
        self._lowered: dict[str, _native.Kernel] = {}
        self._has_ended = False

    def __bool__(self) -> bool:
        return bool(self._lowered)

    def end(self) -> None:
        self._has_ended = True
        self._lowered.clear()

    def prepare(self, launch: Launch) -> Execute:
        kernel = self._lower(launch)
        run = functools.partial(self._run, kernel, launch)
        place = Place(launch.devices, run, functools.partial(self._deadlock, kernel))

        def execute(device: int | None, share: Share) -> None:
            if self._has_ended:
                raise RuntimeError(
                    f"{launch.name} was compiled in a tilesim.emulate block that ended; "
                    "compile it again"
                )
            share = dataclasses.replace(share, kept=Kept())
            self._device.note(launch, share.kept)
            if device is None or not launch.communicates:
                run([share], device)
            else:
                share = self.world.with_lasting_outputs(launch, device, share)
                self.world.attend(place, device, share)

        return execute

    def _lower(self, launch: Launch) -> _native.Kernel:
        for array in launch.inputs + launch.outputs:
            if not _native.is_known_dtype(array.dtype):
                raise unsupported(f"arrays of {array.dtype}", launch.call_site)
        if (kernel := self._lowered.get(record := launch.to_json())) is None:
            kernel = self._lowered[record] = self._device.ask(_native.Kernel, record)
        try:
            self._device.ask(self._device.native.check, kernel)
        except KernelError as error:
            raise refusal(error.finding) from None
        return kernel

    def _run(
        self,
        kernel: _native.Kernel,
        launch: Launch,
        shares: Sequence[Share],
        place: int | None = None,
    ) -> None:
        inputs = [buffer for share in shares for buffer in share.inputs]
        outputs = [buffer for share in shares for buffer in share.outputs]
        start = functools.partial(self._device.native.run, kernel, (inputs, outputs), place)
        error: Exception | None
        try:
            kept, error = self._device.execute(launch, start, place)
            for share in shares:
                share.kept.native, share.kept.verdict = kept.native, kept.verdict
        except RuntimeError as bug:
            error = bug
        if error is not None:
            # XLA keeps only the text of a callback's exception.
            if not isinstance(error, InterruptedError):
                self._device.errors.owe(error)
            raise error

    def _deadlock(self, kernel: _native.Kernel, present: Sequence[int]) -> Exception:
        error = self._device.error_of(json.loads(self._device.native.absence(kernel, present)))
        self._device.errors.owe(error)
        return error
