"""Plants a fault in each condition of the TPU's verdict, and checks that tests/tpu notices.

It builds a copy of the emulator once, with all the faults in it, and `FAULT` picks one for a run.
Usage: python tests/mutation/tpu_verdict.py [FOLDER]    (a folder is kept, so a rerun builds less)
"""

import os
import pathlib
import re
import shutil

from planting import ROOT, build, in_folder, plant, run

RANDOM_TEST = "interleavings::"
PROGRAMS = int(os.environ.get("PROGRAMS", 10000))

OBSERVERS = "emulator/src/tpu/observers"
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


def copy(folder: pathlib.Path) -> None:
    """Copies the two crates that the tests need."""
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


def read(path: str) -> str:
    return (ROOT / path).read_text()


def main(folder: pathlib.Path) -> int:
    copy(folder)
    placed = {name: (f"{OBSERVERS}/{file}", old, new) for name, (file, old, new) in FAULTS.items()}
    doubts = plant(
        folder, placed, f"{OBSERVERS}/doubt.rs", f"{OBSERVERS}/reporter.rs", "self.doubts.insert("
    )
    tests, faults = build(folder, "-p", "tilesim-emulator", "--test", "tpu"), [*doubts, *FAULTS]
    clean = run(tests, "none", PROGRAMS)
    assert clean.returncode == 0, clean.stdout
    missed = 0
    for fault in faults:
        program = re.search(r"program (\d+) is", run(tests, fault, PROGRAMS, RANDOM_TEST).stdout)
        others = re.findall(
            r"test (\S+) \.\.\. FAILED", run(tests, fault, 0, "conditions::").stdout
        )
        found = [f"random program {program[1]}"] if program else others[:1]
        missed += not found
        print(f"{fault:32} {found[0] if found else 'MISSED'}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} faults were found")
    return int(missed > 0)


if __name__ == "__main__":
    in_folder(main)
