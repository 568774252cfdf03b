"""Replaces a folder's checkpoint, so that a reader gets one whole model or an error.

The new files are written aside. Then config.json goes away first, and comes back last.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from . import files, manifest
from .files import ASIDE, CONFIG, GENERATION_CONFIG, INDEX, SCHEME_FILES
from .places import Places

_SETTINGS = (CONFIG, GENERATION_CONFIG, INDEX, *SCHEME_FILES)


def _earlier_weights(folder: Path, skeleton: Any) -> tuple[list[Path], list[Path]]:
    """The files that the new checkpoint replaces, and those that it must leave.

    A publisher's may hold parts that the model does not load, such as a prediction head.
    """
    shards = sorted(folder.glob("model-*-of-*.safetensors"))  # a killed save may have left some
    try:
        listed = files.weight_files(folder)
        is_same_family = (
            files.read_json(folder / CONFIG).get("model_type") == skeleton.config.model_type
        )
        with ExitStack() as open_files:
            tensors = files.Tensors(listed, open_files)
            is_publishers = is_same_family and manifest.read(tensors) is None
            names = {name: tensors.file_of(name) for name in tensors if is_publishers}
    except (OSError, ValueError):  # no checkpoint, or one that nothing can read
        return [*shards, *folder.glob(files.WEIGHTS)], []

    places, modules = Places(skeleton), dict(skeleton.named_modules(remove_duplicate=False))

    def is_written_back(name: str) -> bool:
        owner = name.rpartition(".")[0]
        targets = (places.find(each).target for each in (name, f"{owner}.weight"))
        return any(
            t in places.state or (owner and t.rpartition(".")[0] in modules) for t in targets
        )

    lost = {
        name: path
        for name, path in names.items()
        if not (is_written_back(name) or name.endswith("inv_freq"))
    }
    kept = set(lost.values())
    for name, path in lost.items():
        if path.name.startswith("model") and any(
            p == path and n not in lost for n, p in names.items()
        ):
            raise ValueError(
                f"{path} holds {name}, which the model lacks, so replacing it would lose that: "
                "save to another folder, or delete the checkpoint first"
            )
    return sorted({*listed, *shards} - kept), sorted(kept)


@contextmanager
def replacing_checkpoint(folder: Path, skeleton: Any) -> Iterator[tuple[Path, bool]]:
    """Gives an empty folder to write in, and whether other weight files stay beside its own."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        handle = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, handle)
        fcntl.flock(handle, fcntl.LOCK_EX)  # one saver at a time, and a killed one lets go
        earlier, kept = _earlier_weights(folder, skeleton)
        leftovers = list(folder.glob(f"{ASIDE}*"))
        # A save that was killed between its moves has left the only copy of some files there.
        for leftover in leftovers:
            if (folder / CONFIG).exists() or not any(leftover.glob("old/*")):
                shutil.rmtree(leftover)
        aside = Path(tempfile.mkdtemp(prefix=ASIDE, dir=folder))
        new, old = aside / "new", aside / "old"
        stack.callback(shutil.rmtree, aside, ignore_errors=True)
        new.mkdir()
        old.mkdir()
        yield new, bool(kept)
        for path in new.iterdir():
            if folder / path.name in kept:
                raise ValueError(
                    f"{folder / path.name} holds tensors that the model lacks: save elsewhere"
                )
            shutil.copymode(new / CONFIG, path)  # safetensors ignores the umask
            with path.open("rb") as file:
                os.fsync(file.fileno())
        arriving = sorted((path.name for path in new.iterdir()), key=lambda name: name == CONFIG)
        leaving = dict.fromkeys([*_SETTINGS, *(path.name for path in earlier), *arriving])
        moves = [(folder / name, old / name) for name in leaving if os.path.lexists(folder / name)]
        _move([*moves, *((new / name, folder / name) for name in arriving)])
        os.fsync(handle)
        for leftover in leftovers:
            shutil.rmtree(leftover, ignore_errors=True)


def _move(moves: list[tuple[Path, Path]]) -> None:
    """All of them, or after an error none."""
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
