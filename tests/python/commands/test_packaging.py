"""tests/install/run builds and installs each form, which takes too long to do here."""

import pathlib
import subprocess
import sys
import tarfile

ROOT = pathlib.Path(__file__).parents[3]


def test_cargo_reads_the_source_distribution(tmp_path):
    subprocess.run([sys.executable, "-m", "maturin", "sdist", "-o", tmp_path], cwd=ROOT, check=True)
    (archive,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        assert not any("/golden/" in name for name in files.getnames())
        files.extractall(tmp_path, filter="data")
    (manifest,) = tmp_path.glob("*/python/Cargo.toml")
    # Unlike `cargo metadata`, it refuses a manifest that names a missing target, as a build does.
    command = ["cargo", "fetch", "--locked", "--manifest-path", manifest]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
