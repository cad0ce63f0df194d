"""The errors of one `emulate` block, none of which may go unseen."""

import contextlib
import threading
from collections.abc import Iterator

from tilesim._findings import KernelError, Unsupported
from tilesim._handlers import was_swallowed


class Errors:
    def __init__(self) -> None:
        self._owed: dict[str, Exception] = {}
        """By their text, so that a repeated one is shown once."""
        self._raised: dict[int, Exception] = {}
        """The latest that went straight to the program, on each thread."""

    def owe(self, error: Exception) -> None:
        """The block's end raises it."""
        self._owed.setdefault(str(error), error)

    @contextlib.contextmanager
    def raised_at_once(self, *kinds: type[Exception]) -> Iterator[None]:
        """With no XLA in between, an error reaches the program, and is owed only if it is lost."""
        try:
            yield
        except Exception as error:
            if isinstance(error, kinds or (KernelError, Unsupported)):
                earlier = self._raised.get(threading.get_ident())
                self._raised[threading.get_ident()] = error
                if earlier is not None and earlier is not error and was_swallowed(earlier):
                    self.owe(earlier)
            raise

    def settle(self, raised: BaseException | None) -> None:
        """Raises one of them, with the others as its notes. `raised` is leaving the block."""
        at_once, self._raised = self._raised, {}
        for error in at_once.values():
            if not _led_to(error, raised) and was_swallowed(error):
                self.owe(error)
        owed, self._owed = self._owed, {}
        if not owed or isinstance(raised, KeyboardInterrupt):
            return
        # XLA keeps only the text of a callback's exception.
        text = "" if raised is None else str(raised)
        crossed = next((error for own, error in owed.items() if own in text), None)
        is_ours = isinstance(raised, KernelError | Unsupported)
        first = raised if raised and is_ours else crossed or next(iter(owed.values()))
        for own in owed:
            if own != str(first):
                first.add_note(f"\nAlso in this block:\n{own}")
        if first is raised:
            return
        if raised and crossed:
            raise first.with_traceback(raised.__traceback__) from None
        raise first.with_traceback(None)


def _led_to(error: Exception, raised: BaseException | None) -> bool:
    while raised is not None and raised is not error:
        raised = raised.__context__
    return raised is error
