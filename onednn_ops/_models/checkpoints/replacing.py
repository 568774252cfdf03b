"""Replaces a folder's checkpoint, so that a failure leaves the earlier one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import CONFIG, INDEX, WEIGHTS, read_index


@contextmanager
def replacing_checkpoint(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. Its files move into `folder` if nothing fails."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        new, old = Path(temporary, "new"), Path(temporary, "old")
        new.mkdir()
        old.mkdir()
        yield new
        shutil.copymode(new / CONFIG, new / WEIGHTS)  # safetensors ignores the umask
        for path in new.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        _move_in(new, old, folder)
    # Shards of the earlier checkpoint, which the one file now takes precedence over.
    with suppress(OSError, ValueError):
        for name in {*read_index(folder / INDEX).values(), INDEX} - {WEIGHTS}:
            (folder / name).unlink(missing_ok=True)


def _move_in(new: Path, old: Path, folder: Path) -> None:
    """The weights go last, in one atomic step. Until then the small files can be put back."""
    small = [path.name for path in new.iterdir() if path.name != WEIGHTS]
    for name in small:
        if (folder / name).exists():
            shutil.copy2(folder / name, old / name)
    try:
        for name in *small, WEIGHTS:
            (new / name).replace(folder / name)
    finally:
        moved = [name for name in small if not (new / name).exists()]
        for name in moved if (new / WEIGHTS).exists() else []:
            if (old / name).exists():
                (old / name).replace(folder / name)
            else:
                (folder / name).unlink()
