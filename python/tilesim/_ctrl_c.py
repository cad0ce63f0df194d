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


class CtrlC:
    def __init__(self) -> None:
        self.interrupt = _native.Interrupt()
        """For launches that start now. It stays requested until Python has raised."""
        self._is_postponed = False
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Does nothing off the main thread, or if the program has its own plans for SIGINT."""
        handler = signal.getsignal(signal.SIGINT)
        is_ours = isinstance(getattr(handler, "__self__", None), CtrlC)
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or not (is_ours or handler is signal.default_int_handler):
            yield
            return
        self._reader, writer = socket.socketpair()
        self._reader.setblocking(False)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        # An event loop needs to hear of signals too. An enclosing block does not.
        self._forward_to = -1 if is_ours else previous
        signal.signal(signal.SIGINT, self._handle)
        watcher = threading.Thread(target=self._watch, name="tilesim-ctrl-c", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            writer.shutdown(socket.SHUT_WR)
            watcher.join()
            signal.set_wakeup_fd(previous)
            if signal.getsignal(signal.SIGINT) == self._handle:
                signal.signal(signal.SIGINT, handler)
            writer.close()
            self._reader.close()

    def raise_if_postponed(self) -> None:
        with self._lock:
            was_postponed, self._is_postponed = self._is_postponed, False
        if was_postponed:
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
