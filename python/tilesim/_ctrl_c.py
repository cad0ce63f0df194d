"""Carries Ctrl-C to running kernels.

Python handles signals on the main thread, between bytecodes. While a kernel runs, that thread is
inside the kernel or waits for it in XLA. So a second thread listens on the interpreter's wakeup
descriptor, which is written at once, and stops the kernels; then the main thread is free to raise
KeyboardInterrupt.
"""

import _thread
import contextlib
import os
import select
import signal
import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from tilesim import _native

_RETRY_SECONDS = 0.05
"""How often a postponed KeyboardInterrupt is tried again."""

_shielded: set[CodeType] = set()


def shield[F: Callable[..., object]](function: F) -> F:
    """Postpones KeyboardInterrupt until `function` has returned."""
    _shielded.add(function.__code__)
    return function


class _CtrlC:
    def __init__(self) -> None:
        self.interrupt = _native.Interrupt()
        """For launches that start now. It stays requested until Python has raised."""
        self._is_postponed = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Does nothing off the main thread, or if the program or an outer block handles SIGINT."""
        handler = signal.getsignal(signal.SIGINT)
        if not _on_main_thread() or handler is not signal.default_int_handler:
            yield
            return
        self._reader, writer = socket.socketpair()
        self._reader.setblocking(False)
        writer.setblocking(False)
        # An event loop may have been listening, and still needs to get signals.
        self._forward_to = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, self._handle)
        watcher = threading.Thread(target=self._watch, name="tilesim-ctrl-c", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            writer.shutdown(socket.SHUT_WR)
            watcher.join()
            signal.set_wakeup_fd(self._forward_to)
            if signal.getsignal(signal.SIGINT) == self._handle:
                signal.signal(signal.SIGINT, handler)
            writer.close()
            self._reader.close()

    @contextlib.contextmanager
    def draining(self, raised: BaseException | None) -> Iterator[None]:
        """Goes around a shielded wait for launches. After Ctrl-C, it cuts them short."""
        if is_interrupted := isinstance(raised, KeyboardInterrupt):
            self.interrupt.request()
        try:
            yield
        finally:
            with self._lock:
                is_owed = self._is_postponed and _on_main_thread()
                if is_interrupted or is_owed:
                    self._is_postponed = False
                    self.interrupt = _native.Interrupt()
        if is_owed:
            raise KeyboardInterrupt from None

    def _watch(self) -> None:
        while True:
            is_quiet = not select.select([self._reader], [], [], _RETRY_SECONDS)[0]
            with self._lock:
                if not self._read_signals():
                    return
                if is_quiet and self._is_postponed:
                    _thread.interrupt_main()

    def _read_signals(self) -> bool:
        """Returns whether more can come."""
        try:
            numbers = self._reader.recv(4096)
        except BlockingIOError:
            return True
        if signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) == self._handle:
            self.interrupt.request()
        if self._forward_to != -1:
            with contextlib.suppress(OSError):
                os.write(self._forward_to, numbers)
        return bool(numbers)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        with self._lock:
            self.interrupt.request()
            callers = traceback.walk_stack(frame)
            self._is_postponed = any(caller.f_code in _shielded for caller, _ in callers)
            if self._is_postponed:
                return
            self._read_signals()
            self.interrupt = _native.Interrupt()
        raise KeyboardInterrupt


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


CTRL_C = _CtrlC()
