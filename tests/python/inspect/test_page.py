"""The report page, in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_kernels import TILE, like
from tutorial_kernels import race, sums
from unproved_kernels import TERMS, summed_rows

import tilesim

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --window-size=1200,900"
FLAGS += " --no-sandbox" * (os.geteuid() == 0)
HELPERS = """
const all = (selector) => [...document.querySelectorAll(selector)];
const text = document.body.innerText;
const point = (node, x, y) => {
  const { left, top } = node.getBoundingClientRect();
  for (const kind of ["pointerenter", "pointermove"])
    node.dispatchEvent(new PointerEvent(kind, { clientX: left + x, clientY: top + y }));
};
"""


def ask(inspection, folder, question, dark=False):
    """The value of a JavaScript expression on the page."""
    page = folder / "page.html"
    inspection.save_page(page)
    script = f"{HELPERS} document.body.dataset.answer = JSON.stringify({question});"
    page.write_text(f"{page.read_text()}<script>{script}</script>")
    scheme = f"--blink-settings=preferredColorScheme={int(not dark)}"
    profile = f"--user-data-dir={folder / 'profile'}"
    command = [BROWSER, *FLAGS.split(), scheme, profile, "--dump-dom", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r'data-answer="([^"]*)"', document)[1]))


@pytest.mark.parametrize("dark", [False, True])
def test_a_race(tmp_path, dark):
    question = """{
      marked: all("pre .marked").map((line) => line.textContent.match(/plgpu.(\\w+)/)[1]),
      sides: [0, 1].map((at) =>
        (point(all(`rect.side${at}`)[0], 1, 1), all(".readout")[0].textContent)),
      element: (point(all("canvas")[2], 6, 2), all("figure .readout")[2].textContent),
      requests: performance.getEntriesByType("resource").length,
      colours: ["backgroundColor", "color"].map((name) => getComputedStyle(document.body)[name]),
      text,
    }"""
    seen = ask(race().launch.inspect(), tmp_path, question, dark)
    assert seen["marked"] == ["copy_gmem_to_smem", "tcgen05_mma"]
    assert ["copies into a" in seen["sides"][0], "multiplies into" in seen["sides"][1]] == [1, 1]
    assert re.match(r"\[1, 1\]: -?\d+\nracing_matmul.py:28", seen["element"])
    paper, ink = (int(re.search(r"\d+", colour)[0]) for colour in seen["colours"])
    assert (ink - paper if dark else paper - ink) > 150
    assert seen["requests"] == 0 and "order, not time" in seen["text"]


def test_a_tpus_slots(tmp_path):
    question = 'all("table")[1].innerText.split("\\n").map((row) => row.split("\\t"))'
    assert ask(sums().launches[0].inspect(), tmp_path, question)[1:] == [
        ["slot 0", "[0, 0]", "", "[0, 2]", "", "[1, 1]", ""],
        ["slot 1", "", "[0, 1]", "", "[1, 0]", "", "[1, 2]"],
    ]


def test_markup_stays_text(tmp_path):
    def kernel(x_ref, out_ref, unwritten):
        out_ref[...] = unwritten[...] + x_ref[...]  # </script><!--<b id="made">

    markup = '</script><img id="made" src="x">'
    scratch = [pltpu.VMEM(TILE.shape, TILE.dtype)]
    kernel.__name__ = markup
    with pytest.raises(tilesim.KernelError) as raised, tilesim.emulate("tpu-v5e"):
        pl.pallas_call(kernel, like(TILE), scratch_shapes=scratch)(TILE)
    launch = raised.value.launch
    inspection = type(launch)(**vars(launch) | {"name": markup}).inspect()
    made, text = ask(inspection, tmp_path, '[all("#made").length, text]')
    assert made == 0 and markup in text and '</script><!--<b id="made">' in text
    frame = re.fullmatch(
        r'<iframe sandbox=[^<>]* srcdoc="([^"<>]*)"></iframe>', inspection._repr_html_()
    )
    assert (tmp_path / "page.html").read_text().startswith(html.unescape(frame[1]))


def test_a_million_events_make_a_small_page(tmp_path):
    def kernel(x_ref, out_ref):
        def step(i, _):
            out_ref[0] = x_ref[i % 2]

        jax.lax.fori_loop(0, 500_000, step, None)

    x, scalars = np.ones(2, np.float32), pl.BlockSpec(memory_space=pltpu.SMEM)
    with tilesim.emulate("tpu-v5e") as run:
        pl.pallas_call(kernel, like(x[:1]), in_specs=[scalars], out_specs=scalars)(x)
    nodes, text = ask(run.launches[0].inspect(), tmp_path, '[all("*").length, text]')
    assert "500 of 1,000,0" in text and nodes < 2000
    assert (tmp_path / "page.html").stat().st_size < 200_000


def test_the_verdict(tmp_path):
    with tilesim.emulate("h100") as run:
        summed_rows(TERMS)
    (launch,) = run.launches
    shown = ask(launch.inspect(), tmp_path, "all('.verdict')[0].innerText")
    assert "not proved" in shown and str(launch.verdict.reasons[0]).replace("`", "") in shown
