import json
import pathlib
import subprocess
import sys

FOLDER = pathlib.Path(__file__).parent
COMMAND = pathlib.Path(sys.executable).with_name("tilesim")


def tilesim(*arguments, **options):
    return subprocess.run(
        [COMMAND, *arguments], capture_output=True, text=True, timeout=180, **options
    )


def run(program, *arguments, options=()):
    """The finished process, with the `answer` of `--json` and the program's own `lines`."""
    target = program.name.rpartition("-")[2]
    done = tilesim("exec", "--target", target, "--json", *options, program, *arguments)
    *done.lines, last = done.stdout.splitlines()
    done.answer = json.loads(last)
    return done


def line_of(source, marker):
    lines = (FOLDER / source).read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"// {marker}"))
    return str(FOLDER / source), number


def places(finding):
    """For each side, its line and those of its callers."""
    sides = filter(None, [finding, finding["other"]])
    return {(one["file"], one["line"]) for side in sides for one in (side, *side["callers"])}
