"""Runs each case in a process that can be killed, whatever executor the call comes from.

So a crash or an endless loop breaks no pool, and threads do not share their patches. A process
serves one case after another, and ends when its parent does or after a while without work.
"""

import contextlib
import dataclasses
import importlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Mapping
from typing import IO, Any, Self, cast

import cloudpickle

from tilesim._fuzz.pickling import pack
from tilesim._fuzz.sameness import Reads, digest, fingerprint, is_users_file, native_variables
from tilesim._fuzz.trial import BROKEN, End, Job
from tilesim._imports import when_imported
from tilesim._run import current_target, emulate

ENDLESS = "it did not end within"
_IDLE_SECONDS = 60
_START_SECONDS = 300
_LOG_BYTES = 2000
_JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_num_cpu_devices",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


@dataclasses.dataclass(frozen=True)
class Parcel:
    """All that another process needs to run a job's cases."""

    id: str
    jobs: tuple[bytes, ...]
    """With the user's modules by name, and by value for a process that cannot import them."""
    path: tuple[str, ...]
    folder: str
    jax_settings: Mapping[str, Any]
    torch_settings: Mapping[str, Any]
    """Each is empty unless the program has imported that framework."""
    timeout: float
    fingerprint: str
    """The same for parcels that set up the same process."""

    @classmethod
    def of(cls, job: Job, timeout: float) -> Self:
        try:
            jobs, prints = [pack(job)], [fingerprint(job)]
        except Exception as error:
            raise TypeError(f"`build` and `reference` must be picklable: {error}") from error
        names = {getattr(it, "__module__", None) for it in (job.build, job.reference, job.compare)}
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            for module in (sys.modules[name] for name in names if name in sys.modules):
                if is_users_file(getattr(module, "__file__", None)):
                    cloudpickle.register_pickle_by_value(module)
                    stack.callback(cloudpickle.unregister_pickle_by_value, module)
            jobs.append(pack(job))
            prints.append(fingerprint(job))
        jax = sys.modules.get("jax")
        settings = {name: getattr(jax.config, name) for name in _JAX_SETTINGS} if jax else {}
        setting = tuple(sys.path), os.getcwd(), settings, _torch_settings(), timeout
        whole = digest((prints, setting, sys.version, native_variables(environment())))
        return cls(uuid.uuid4().hex, tuple(jobs), *setting, whole)


def _torch_settings() -> dict[str, Any]:
    if not (torch := sys.modules.get("torch")):
        return {}
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    return {"dtype": dtype, "block": current_target()}


def environment() -> dict[str, str]:
    return {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"}


class _Sandbox:
    def __init__(self, parcel: Parcel) -> None:
        self.parcel = parcel
        self.is_busy = True
        self.idle_since = time.monotonic()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment(),
            # Ctrl-C is for the parent, which keeps the results and then ends this.
            start_new_session=True,
        )

    def ask(self, question: object, timeout: float) -> End:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        try:
            pickle.dump(question, questions)
            questions.flush()
            if select.select([answers], [], [], timeout)[0]:
                return End(*pickle.load(answers))
            cause = f"{ENDLESS} {timeout:g} s"
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            cause = f"its process died: {signal.strsignal(-status) if status < 0 else status}"
        self.kill()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return End("crashed", cause, self._log.read().decode(errors="replace") or cause)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for file in (self._log, self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert file is not None
                file.close()


_sandboxes: list[_Sandbox] = []
_lock = threading.Lock()


def run_case(parcel: Parcel, config: bytes, seed: int) -> End:
    """The task that an executor gets."""
    with _lock:
        for old in [it for it in _sandboxes if not it.is_busy and not _can_serve(it, parcel)]:
            _sandboxes.remove(old)
            old.close()
        idle = next((it for it in _sandboxes if not it.is_busy), None)
        sandbox = idle or _Sandbox(parcel)
        sandbox.is_busy = True
        _sandboxes.extend([] if idle else [sandbox])
    try:
        if not idle and (start := sandbox.ask(parcel, _START_SECONDS)).outcome != "ready":
            sandbox.kill()
            return End(BROKEN, f"a worker could not start: {start.cause}", start.detail)
        return sandbox.ask((config, seed), parcel.timeout)
    finally:
        sandbox.idle_since, sandbox.is_busy = time.monotonic(), False


def _can_serve(sandbox: _Sandbox, parcel: Parcel) -> bool:
    is_awake = time.monotonic() - sandbox.idle_since < _IDLE_SECONDS / 2
    return sandbox.parcel.id == parcel.id and sandbox.is_alive and is_awake


def release(parcel: Parcel) -> None:
    """Ends the processes that this one has started for a job."""
    with _lock:
        for sandbox in [it for it in _sandboxes if it.parcel.id == parcel.id]:
            if sandbox.is_busy:
                sandbox.kill()
            else:
                _sandboxes.remove(sandbox)
                sandbox.close()


def _load(parcel: Parcel) -> Job:
    sys.path[:0] = parcel.path
    with contextlib.suppress(OSError):
        os.chdir(parcel.folder)

    def set_up_jax() -> None:
        for name, value in parcel.jax_settings.items():
            sys.modules["jax"].config.update(name, value)

    def set_up_torch() -> None:
        torch = sys.modules["torch"]
        torch.set_default_dtype(getattr(torch, parcel.torch_settings.get("dtype", "float32")))

    for name, set_up in (("jax", set_up_jax), ("torch", set_up_torch)):
        when_imported(name, set_up, contextlib.ExitStack())
    # A module that was imported inside a block may ask for the GPU as it is imported.
    block = parcel.torch_settings.get("block")
    with emulate(block) if block else contextlib.nullcontext():
        try:
            job = pickle.loads(parcel.jobs[0])
        except Exception:
            job = pickle.loads(parcel.jobs[-1])
    # So that no case's time goes on imports.
    if "torch" in sys.modules:
        importlib.import_module("tilesim._torch")
    if "jax" in sys.modules or (parcel.jax_settings and "torch" not in sys.modules):
        importlib.import_module("tilesim._jax")
    return cast(Job, job)


def _serve() -> None:
    def answer(end: End, answers: IO[bytes]) -> None:
        pickle.dump(tuple(end), answers)
        answers.flush()

    with open(os.dup(0), "rb") as questions, open(os.dup(1), "wb") as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        reads = Reads()
        parcel = pickle.load(questions)
        try:
            job = _load(parcel)
        except Exception as error:
            return answer(End(BROKEN, repr(error), traceback.format_exc()), answers)
        answer(End("ready"), answers)
        while select.select([questions], [], [], _IDLE_SECONDS)[0] and questions.peek(1):
            config, seed = pickle.load(questions)
            # In case the parent is killed while this case never ends.
            signal.alarm(int(min(2 * parcel.timeout + 1, 2**30)))
            end = job.run(pickle.loads(config), seed)
            answer(end._replace(reads=reads.so_far()), answers)
            signal.alarm(0)
