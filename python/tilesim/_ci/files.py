"""Writes the files that a run is asked for."""

import contextlib
import os
import pathlib
import shutil
import tempfile


def absolute(path: pathlib.Path) -> pathlib.Path:
    """The file need not exist. A `ValueError` says why it never could."""
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()
    except OSError as error:
        raise ValueError(f"cannot use {path}: {error.strerror}") from None
    return path.resolve()


def check_writable(path: pathlib.Path) -> None:
    """Raises a `ValueError` before the run, so that its results are not lost at the end."""
    folder = next(it for it in path.parents if it.exists())
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: {folder} is read-only")


def replace(path: pathlib.Path, text: str) -> None:
    """A reader sees the old file or the new one, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        (new := pathlib.Path(folder, path.name)).write_text(text, "utf-8")
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)
