"""Runs a launch again from its kept inputs, to save it or to look inside."""

import html
import json
import linecache
import os

from tilesim import _native
from tilesim._ctrl_c import CTRL_C
from tilesim._findings import read_failure, read_finding
from tilesim._float_mode import keeping_subnormals
from tilesim._launch import Launch
from tilesim._memory import Memory
from tilesim._verdict import read_verdict


def capture(launch: Launch) -> _native.Capture:
    kept = launch._kept
    if kept is None or kept.native is None:
        raise ValueError(
            f"the inputs of this launch of {launch.name} were not kept, or it has not run yet; "
            "pass `keep_inputs=True` to `emulate`, and ask once the block has ended"
        )
    # `linecache` also knows the cells of a notebook.
    return kept.native.capture(lambda file: "".join(linecache.getlines(file)))


class Inspection:
    """A replay of one launch. A notebook shows it as the report page."""

    def __init__(self, launch: Launch) -> None:
        try:
            with CTRL_C.listening(), keeping_subnormals():
                self._replay, snapshot = capture(launch).replay(CTRL_C.interrupt)
        except _native.Failure as failure:
            raise read_failure(json.loads(str(failure))) from None
        self.findings = [read_finding(one) for one in json.loads(self._replay.findings())]
        """What the replay reports, under the options of the original run."""
        verdict = json.loads(self._replay.verdict())
        self.verdict = read_verdict(verdict) if verdict else None
        """The replay's verdict, or `None` if the kernel did not run to its end."""
        self.memory = Memory(snapshot)
        """The memory where the run stopped, or else after its first finding, or else at its end."""

    def save_page(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one self-contained HTML file."""
        self._replay.save_page(path)

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes the order of events as a trace for Perfetto."""
        self._replay.save_timeline(path)

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's.
        return (
            '<iframe sandbox="allow-scripts" title="tilesim report" '
            'style="width: 100%; height: 720px; border: 0; resize: vertical" '
            f'srcdoc="{html.escape(self._replay.page())}"></iframe>'
        )
