"""scripts/check-layers passes a layered workspace, and fails on each kind of fault."""

import pathlib
import subprocess
import sys

import pytest

SCRIPT = pathlib.Path(__file__).parents[3] / "scripts" / "check-layers"
LAYERED = {
    "Cargo.toml": '[workspace]\nmembers = ["isa"]\n'
    '[package]\nname = "top"\n[dependencies]\nlow = "1"',
    "src/lib.rs": "mod machine; mod memory; pub use machine::Core;",
    "src/machine/mod.rs": "mod core; mod units; pub use self::core::Core;",
    "src/machine/core.rs": "use super::units::{self, dma::start}; pub struct Core;",
    "src/machine/units/mod.rs": "pub(in crate::machine) mod dma; use self::dma::start;",
    "src/machine/units/dma.rs": "use {crate::memory::View, super::Bus};",
    "src/memory.rs": '// crate::Core\nconst A: &str = "crate::Core";\n'
    "#[cfg(test)]\nmod tests {\n    use crate::Core;\n}\n",
    "isa/Cargo.toml": '[package]\nname = "low"\n',
    "isa/src/lib.rs": "",
}
FAULTS = {
    "through a re-export": ("src/memory.rs", "use crate::{Core as C};", "memory uses crate::Core"),
    "with no use": ("src/memory.rs", "fn f(_: crate::machine::Core) {}", "memory uses crate::"),
    "in an inner folder": (
        "src/machine/units/dma.rs",
        "use super::super::{core::{Core}};",
        "units is in a cycle",
    ),
    "between crates": ("isa/Cargo.toml", '[dependencies]\ntop = "1"', "low must not depend on top"),
}


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


def test_layers_that_point_one_way_pass(tmp_path):
    done = check(tmp_path, LAYERED)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", FAULTS)
def test_a_dependency_that_points_back_fails(tmp_path, name):
    file, addition, message = FAULTS[name]
    done = check(tmp_path, LAYERED | {file: LAYERED[file] + addition})
    assert done.returncode == 1 and message in done.stderr, done.stderr
