"""Records which instructions ptxas accepts: python conformance/recorder/legality.py PTXAS

It needs no GPU. A new seed finds what the table of legal forms has only learnt by heart.
"""

import argparse
import pathlib
import re
import subprocess
import tempfile
import zipfile

import ptx_forms

GOLDEN = pathlib.Path(__file__).parents[1] / "golden/ptxas/forms.zip"
MODULE = f""".version VERSION
.target TARGET
.address_size 64
.global .align 128 .b8 in_global[1024]; .const .align 128 .b8 in_const[1024];
.visible .entry k(.param .align 64 .b8 k_0[128]) {{
{ptx_forms.DECLARATIONS}bra L;
FORMS
L: ret;
}}
"""
ERROR = re.compile(r"k.ptx, line (\d+); (?:error|fatal) *: (.*)")
FIRST_LINE = 1 + MODULE.splitlines().index("FORMS")
CHIPS = [f"sm_{it} 9.5" for it in ("80", "90a", "100a", "103a", "120a")]
# These are asked only about forms that the next of those chips has.
TARGETS = "52 60 70 75 86 89 90 100 100f 103f 120 120f"
VERSIONS = {
    "75": "6.3 6.5",
    "80": "7.0 7.1 7.3 7.4 7.7",
    "90": "7.8",
    "90a": "8.0 8.1 8.2 8.3 8.5",
    "100a": "8.6 8.7 8.8 9.0 9.2 9.3",
    "120a": "8.7 9.0 9.1 9.4",
}
OTHERS = [f"sm_{it} 9.5" for it in TARGETS.split()]
OTHERS += [f"sm_{target} {it}" for target, all_ in VERSIONS.items() for it in all_.split()]


def places(said: str, count: int) -> dict[int, str]:
    """The first error of each of so many forms."""
    found = ((int(line) - FIRST_LINE, cause) for line, cause in reversed(ERROR.findall(said)))
    return {at: cause for at, cause in found if 0 <= at < count}


class Assembler:
    def __init__(self, ptxas: str, platform: str) -> None:
        self.ptxas, (self.target, self.version) = ptxas, platform.split()
        self.number = int(self.target[3:].rstrip("af"))

    def run(self, forms: list[str]) -> tuple[bool, str]:
        text = MODULE.replace("VERSION", self.version).replace("TARGET", self.target)
        chip = self.target if self.number >= 75 else "sm_75"
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "k.ptx").write_text(text.replace("FORMS", "\n".join(forms)))
            command = [self.ptxas, "-O0", "-arch", chip, "k.ptx"]
            try:
                done = subprocess.run(
                    command, cwd=folder, capture_output=True, text=True, timeout=8
                )
            except subprocess.TimeoutExpired:
                return False, "it hangs"
        return done.returncode == 0, done.stderr

    def parse(self, forms: list[str]) -> dict[str, str]:
        """The errors that come before any code is made. An illegal last line stops it there."""
        errors: dict[str, str] = {}
        while forms:
            _, said = self.run([*forms, "add.pred p0, p0, p0;"])
            by_place = places(said, len(forms) + 1)
            errors |= {forms[at]: it for at, it in by_place.items() if at < len(forms)}
            if len(forms) in by_place:
                break
            if not by_place and len(forms) == 1:
                return errors | {forms[0]: said or "it crashes"}
            if not by_place:
                half = len(forms) // 2
                return errors | self.parse(forms[:half]) | self.parse(forms[half:])
            # It has given up at a syntax error.
            forms = forms[max(by_place) + 1 :]
        return errors

    def compile(self, forms: list[str]) -> dict[str, str]:
        """The errors that come while instructions are expanded."""
        errors: dict[str, str] = {}
        while rest := [form for form in forms if form not in errors]:
            is_made, said = self.run(rest)
            errors |= {rest[at]: cause for at, cause in places(said, len(rest)).items()}
            if is_made:
                break
            if not places(said, len(rest)):
                half = len(rest) // 2
                if half == 0:
                    return errors | {rest[0]: said or "it crashes"}
                return errors | self.compile(rest[:half]) | self.compile(rest[half:])
        return errors


def in_batches(forms: list[str], size: int) -> list[list[str]]:
    """A kernel may have only one `.cta_group`."""
    groups = ([it for it in forms if ("cta_group::2" in it) == pair] for pair in (False, True))
    return [group[at : at + size] for group in groups for at in range(0, len(group), size)]


def ask(ptxas: str, forms: list[str]) -> dict[str, dict[str, str]]:
    """For each form, the error on each platform that was asked. It is empty if there is none."""
    answers: dict[str, dict[str, str]] = {form: {} for form in forms}
    for platform in CHIPS + OTHERS:
        assembler, errors = Assembler(ptxas, platform), {}
        chip = next(it for it in CHIPS if Assembler(ptxas, it).number >= assembler.number)
        asked = [form for form in forms if platform == chip or not answers[form][chip]]
        for batch in in_batches(asked, 2000):
            errors |= assembler.parse(batch)
        for form in asked:
            answers[form][platform] = errors.get(form, "")
    # Making code is slow, so only the newest chip that has a form is asked.
    for platform in reversed(CHIPS):
        own = [form for form in forms if not answers[form][platform]]
        forms = [form for form in forms if answers[form][platform]]
        for batch in in_batches(own, 1000):
            for form, error in Assembler(ptxas, platform).compile(batch).items():
                answers[form] = {platform: error}
    # A crash is no answer.
    crash = re.compile("it crashes|it hangs|Internal|Intrinsic")
    return {form: it for form, it in answers.items() if not any(map(crash.search, it.values()))}


def write(path: pathlib.Path, answers: dict[str, dict[str, str]]) -> None:
    def letters(errors: dict[str, str]) -> str:
        return "".join("yn"[bool(errors[it])] if it in errors else "." for it in CHIPS + OTHERS)

    files = {
        "module.ptx": MODULE,
        "platforms.txt": "\n".join(CHIPS + OTHERS),
        "forms.tsv": "\n".join(f"{letters(errors)}\t{form}" for form, errors in answers.items()),
    }
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ptxas")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--effort", type=int, default=2)
    options = parser.parse_args()
    write(GOLDEN, ask(options.ptxas, ptx_forms.draw(options.seed, options.effort)))
