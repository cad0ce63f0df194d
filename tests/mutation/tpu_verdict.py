"""Plants a fault in each condition of the TPU's verdict, and checks that tests/tpu notices.

It builds a copy of the emulator once, with all the faults in it, and `FAULT` picks one for a run.
Usage: python tests/mutation/tpu_verdict.py [FOLDER]    (a folder is kept, so a rerun builds less)
"""

import json
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
RANDOM_TEST = "interleavings::"
PROGRAMS = "10000"

SWITCH = """
pub(crate) fn planted(name: &str) -> bool {
    static FAULT: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    name.split('(').next() == Some(FAULT.get_or_init(|| std::env::var("FAULT").unwrap()))
}
"""

# A file of emulator/src/tpu/observers, a piece of it, and what that becomes. `ON` says whether the
# fault is picked, and `@` is the piece itself.
MATCHING, SEMAPHORES, RACES = "races/matching.rs", "races/semaphores.rs", "races/mod.rs"
FAULTS = {
    "findings are no reason": ("../../run.rs", "self.evidence.doubt_for(&finding);", "if !ON {@}"),
    "any sender queues behind": (MATCHING, "old.sender == Some(sender)", "(ON || @)"),
    "any credit follows a signal": (MATCHING, "signal.happens_before(clock)", "ON || @"),
    "a rival is free": (MATCHING, "old.margin -= amount;", "if !ON {@}"),
    "any wait renews": (MATCHING, "open.grain.saturating_sub(spare)", "if ON {1} else {@}"),
    "a closed match is lost": (MATCHING, "merge(matches, closed);", "if !ON {@}"),
    "a DMA lands whole": (SEMAPHORES, "signal.is_some()", "ON || @"),
    "a started DMA has arrived": (SEMAPHORES, "self.flight.is_none()", "(ON || @)"),
    "a read ignores earlier credits": (SEMAPHORES, "!newest.all(", "!ON && @"),
    "a read ignores later credits": (SEMAPHORES, "margin: 1,", "margin: if ON {999} else {1},"),
    "an access relies on nothing": (RACES, "self.semaphores.matches.has_open(core)", "!ON && @"),
    "a DMA relies on nothing": (
        RACES,
        "self.semaphores.matches.close(run);\n        self.check_peer",
        "if !ON { self.semaphores.matches.close(run); } self.check_peer",
    ),
    "a signal relies on nothing": (
        SEMAPHORES,
        "self.matches.close(run);\n        let (issued",
        "if !ON { self.matches.close(run); } let (issued",
    ),
    "many readers are forgotten": ("sharing.rs", "Use::ReadByMany => writes", "@ && !ON"),
}


def replace(file: pathlib.Path, old: str, new: str) -> None:
    text = file.read_text()
    assert text.count(old) == 1, f"{file.name} has `{old}` {text.count(old)} times"
    file.write_text(text.replace(old, new.replace("@", old)))


def plant(folder: pathlib.Path) -> list[str]:
    """Copies the two crates that the tests need, and returns the names of the faults."""
    for part in ("isa", "emulator"):
        shutil.copytree(ROOT / part, folder / part, dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/tpu", folder / "emulator/tests/tpu", dirs_exist_ok=True)
    shutil.copy(ROOT / "Cargo.lock", folder)
    shared = re.search(r"\[workspace\.package\].*?(?=\[package\])", read("Cargo.toml"), re.DOTALL)
    head = '[workspace]\nmembers = ["isa", "emulator"]\nresolver = "3"\n'
    profile = (
        "[profile.dev]\ndebug = false\n[profile.dev.package]\ntilesim-emulator.opt-level = 1\n"
    )
    (folder / "Cargo.toml").write_text(head + shared[0] + profile)

    (folder / "emulator/src/lib.rs").write_text(read("emulator/src/lib.rs") + SWITCH)
    observers = folder / "emulator/src/tpu/observers"
    for name, (file, old, new) in FAULTS.items():
        replace(observers / file, old, new.replace("ON", f'crate::planted("{name}")'))
    # Besides, each kind of doubt is dropped in turn.
    replace(observers / "doubt.rs", "Clone, Copy,", "Debug, @")
    dropped = '!crate::planted(&format!("{doubt:?}")) && @'
    replace(observers / "reporter.rs", "self.doubts.insert(", dropped)
    doubts = re.findall(r"^    (\w+)(?:\(\w+\))?,$", (observers / "doubt.rs").read_text(), re.M)
    return [*doubts, *FAULTS]


def read(path: str) -> str:
    return (ROOT / path).read_text()


def build(folder: pathlib.Path) -> str:
    command = "cargo test -p tilesim-emulator --test tpu --no-run"
    command += " --message-format=json-render-diagnostics"
    out = subprocess.run(command.split(), cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    return next(filter(None, (json.loads(line).get("executable") for line in out.splitlines())))


def run(tests: str, fault: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    env = {"PROGRAMS": PROGRAMS, **os.environ, "FAULT": fault}
    return subprocess.run([tests, *arguments], env=env, capture_output=True, text=True, check=False)


def main(folder: pathlib.Path) -> int:
    faults, tests = plant(folder), build(folder)
    clean = run(tests, "none")
    assert clean.returncode == 0, clean.stdout
    missed = 0
    for fault in faults:
        program = re.search(r"program (\d+) is", run(tests, fault, RANDOM_TEST).stdout)
        others = re.findall(r"test (\S+) \.\.\. FAILED", run(tests, fault, "conditions::").stdout)
        found = [f"random program {program[1]}"] if program else others[:1]
        missed += not found
        print(f"{fault:32} {found[0] if found else 'MISSED'}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} faults were found")
    return int(missed > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(pathlib.Path(sys.argv[1] if sys.argv[1:] else temporary)))
