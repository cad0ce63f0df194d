"""Plants a fault in each condition of the GPU's verdict, and checks that tests/gpu notices.

It builds a copy of the project once, with all the faults in it, and `FAULT` picks one for a run.
Usage: python tests/mutation/gpu_verdict.py [FOLDER]    (a folder is kept, so a rerun builds less)
"""

import pathlib
import re
import shutil
import subprocess

from planting import ROOT, Fault, build, in_folder, plant, run

RANDOM_TEST = "verdicts::comparison"
# More programs are drawn only for a fault that fewer have not found.
PROGRAMS = (500, 4000)

RACES = "emulator/src/gpu/observers/races"
WORDS, POLLS = f"{RACES}/proof_words.rs", f"{RACES}/proof_polls.rs"
BARRIERS, PHASES = f"{RACES}/proof_barriers.rs", f"{RACES}/phases.rs"
FAULTS: dict[str, Fault] = {
    "findings are no reason": (
        "emulator/src/run.rs",
        "self.evidence.doubt_for(&finding);",
        "if !ON {@}",
    ),
    "unlike atomics commute": (
        WORDS,
        "role == other && role.commutes()",
        "(role == other || ON) && role.commutes()",
    ),
    "a write may follow a poll": (WORDS, "(Role::Seen, _) if !new.writes()", "@ || ON"),
    "any twin is in time": (WORDS, "Lead::UNKNOWN => false", "Lead::UNKNOWN => ON"),
    "earlier values all fail": (POLLS, "repeats(write.old)", "ON || @"),
    "any updates take one course": (POLLS, "has_one_course(&log.writes)", "(ON || @)"),
    "failed tries have no effect": (f"{RACES}/spin.rs", "is_dead(it.0)", "ON || @"),
    "a warp's lanes use an mbarrier as one": (
        BARRIERS,
        "if !self.rules.has_lanes ||",
        "if ON || !self.rules.has_lanes ||",
    ),
    "an arrival is in its phase": (
        PHASES,
        "self.question_phase(&phases, &signal, at, 1);",
        "if !ON {@}",
    ),
}


def main(folder: pathlib.Path) -> int:
    tracked = subprocess.run(
        ["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    for name in tracked.stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    doubts = plant(folder, FAULTS, f"{RACES}/proof.rs", f"{RACES}/proof.rs", "self.seen.insert(")
    tests, faults = build(folder, "--test", "gpu"), [*doubts, *FAULTS]
    clean = run(tests, "none", PROGRAMS[0], "verdicts::")
    assert clean.returncode == 0, clean.stdout
    missed = 0
    for fault in faults:
        others = run(tests, fault, 0, "verdicts::", "--skip", RANDOM_TEST).stdout
        found = re.findall(r"test (\S+) \.\.\. FAILED", others)[:1]
        for programs in PROGRAMS[: 1 if found else None]:
            if "wrong verdicts" in run(tests, fault, programs, RANDOM_TEST).stdout:
                found = [f"{programs} random programs"]
                break
        missed += not found
        print(f"{fault:40} {found[0] if found else 'MISSED'}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} faults were found")
    return int(missed > 0)


if __name__ == "__main__":
    in_folder(main)
