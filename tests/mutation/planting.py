"""Builds a copy of the emulator with many faults in it, of which `FAULT` picks one for a run."""

import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable

ROOT = pathlib.Path(__file__).resolve().parents[2]

# A file, a piece of it, and what that becomes. `ON` says whether the fault is picked, and `@` is
# the piece itself.
type Fault = tuple[str, str, str]

SWITCH = """
pub(crate) fn planted(name: &str) -> bool {
    static FAULT: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    name.split('(').next() == Some(FAULT.get_or_init(|| std::env::var("FAULT").unwrap()))
}
"""


def replace(file: pathlib.Path, old: str, new: str) -> None:
    text = file.read_text()
    assert text.count(old) == 1, f"{file.name} has `{old}` {text.count(old)} times"
    file.write_text(text.replace(old, new.replace("@", old)))


def plant(
    folder: pathlib.Path, faults: dict[str, Fault], enum: str, adder: str, adds: str
) -> list[str]:
    """Besides `faults`, each `Doubt` in the file `enum` can be dropped where `adder` `adds` one.

    Returns the names of those doubts.
    """
    with (folder / "emulator/src/lib.rs").open("a") as library:
        library.write(SWITCH)
    for name, (file, old, new) in faults.items():
        replace(folder / file, old, new.replace("ON", f'crate::planted("{name}")'))
    declaration = re.search(r"enum Doubt \{(.*?)^\}", (folder / enum).read_text(), re.M | re.S)
    assert declaration
    text = (folder / enum).read_text()
    (folder / enum).write_text(re.sub(r"(?=pub\S* enum Doubt)", "#[derive(Debug)] ", text))
    replace(folder / adder, adds, '!crate::planted(&format!("{doubt:?}")) && @')
    return re.findall(r"^    (\w+)(?:\(\w+\))?,$", declaration[1], re.M)


def build(folder: pathlib.Path, *arguments: str) -> str:
    """Returns the path of the tests' executable."""
    command = ["cargo", "test", *arguments, "--no-run", "--message-format=json-render-diagnostics"]
    out = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    messages = [json.loads(line) for line in out.splitlines()]
    return str(
        next(it["executable"] for it in messages if it.get("executable") and it["profile"]["test"])
    )


def run(tests: str, fault: str, programs: int, *arguments: str) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, "PROGRAMS": str(programs), "FAULT": fault}
    return subprocess.run([tests, *arguments], env=env, capture_output=True, text=True, check=False)


def in_folder(main: Callable[[pathlib.Path], int]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(pathlib.Path(sys.argv[1] if sys.argv[1:] else temporary)))
