"""Finds and reads a checkpoint's files."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from torch import Tensor

from ..offloading.budget import BudgetError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Some checkpoints describe their scheme in a file of its own.
SCHEME_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
SCHEME_FILES |= {"quantization_config.json": "auto-round", "hf_quant_config.json": "modelopt"}
ASIDE = ".saving"  # begins the name of the folder in which a save writes its files
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path}: truncated, or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object; got a {type(content).__name__}")
    return content


@contextmanager
def blaming(path: Path, unless_about: Path | None = None) -> Iterator[None]:
    """Around transformers, which meets a bad setting with any kind of error, and names no file."""
    try:
        yield
    except (BudgetError, ImportError, MemoryError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if unless_about and str(error).startswith(str(unless_about)):  # one of ours
            raise
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path}: transformers cannot use its settings. {cause}") from error


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{path}: it has no weight_map")
    for shard in shards.values():
        if not (isinstance(shard, str) and re.fullmatch(r"[^/]+\.safetensors", shard)):
            raise ValueError(f"{path}: {shard!r} is not a safetensors file in the same folder")
    return shards


@contextmanager
def unchanged(config: Path) -> Iterator[None]:
    """A save takes config.json away before it touches another file, and brings a new one last."""

    def identity() -> object:
        return (status := config.stat()).st_ino, status.st_mtime_ns

    if not config.exists() and (aside := sorted(config.parent.glob(f"{ASIDE}*"))):
        raise ValueError(
            f"{config} is missing: a save is replacing the checkpoint, or was killed while it did. "
            f"The files that it had yet to move are in {aside[-1]}"
        )
    before = identity()
    try:
        yield
    finally:
        if not config.exists() or identity() != before:
            raise ValueError(
                f"{config.parent}: a save replaced it while it was being read; load it again"
            )


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if (folder / INDEX).is_file():
        return [folder / shard for shard in sorted(set(read_index(folder / INDEX).values()))]
    others = [path for path in folder.glob("[!.]*.safetensors") if "-of-" not in path.name]
    if len(others) != 1:
        raise FileNotFoundError(
            f"{folder}: it has neither {WEIGHTS} nor {INDEX}. Pickled weights are never read"
        )
    return others


class Tensors(Mapping[str, Tensor]):
    """The tensors of all shards. Each is read when it is asked for, into memory of its own."""

    def __init__(self, paths: Sequence[Path], open_files: ExitStack) -> None:
        self.folder = paths[0].parent
        is_listed = paths != [self.folder / WEIGHTS] and (self.folder / INDEX).is_file()
        self.path = self.folder / INDEX if is_listed else paths[0]
        listed = read_index(self.path) if is_listed else {}
        self.metadata: list[dict[str, str]] = []
        self._files: dict[str, tuple[Path, Any]] = {}
        for path in paths:
            if not path.is_file():
                raise FileNotFoundError(f"{path}: missing, though {INDEX} lists it")
            try:
                # A mapped file would count twice in memory, and break the model if rewritten.
                file = open_files.enter_context(safetensors.safe_open(path, "pt", backend="pread"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path}: truncated, or not safetensors: {error}") from error
            self.metadata.append(file.metadata() or {})
            names = file.keys()
            self._files |= {n: (path, file) for n in names if listed.get(n, path.name) == path.name}
        # An index may list a tensor that was later dropped. That matters only if it is needed.
        self._absent = listed.keys() - self._files.keys()

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._files[name][1].get_tensor(name)
        except (RuntimeError, safetensors.SafetensorError) as error:
            raise self.error(f"the tensor {name} cannot be read: {error}", name) from error

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def lists(self, name: str) -> bool:
        """Whether a shard has this tensor, or the index says that one does."""
        return name in self._files or name in self._absent

    def describe(self, name: str) -> tuple[str, list[int]]:
        """The type, as safetensors names it, and the shape."""
        unread = self._files[name][1].get_slice(name)
        return unread.get_dtype(), unread.get_shape()

    def size_of(self, name: str) -> float:
        """In bytes."""
        dtype, shape = self.describe(name)
        bits = re.search(r"\d+", dtype)
        return math.prod(shape) * int(bits[0] if bits else 8) / 8

    def file_of(self, name: str) -> Path:
        return self._files[name][0]

    def error(self, cause: str, name: str | None = None) -> ValueError:
        """Names the file that holds the tensor `name`, or else the one that should list it."""
        return ValueError(f"{self._files[name][0] if name in self._files else self.path}: {cause}")

    def missing(self, *names: str) -> ValueError:
        more = f", as are {len(names) - 1} more" if names[1:] else ""
        return self.error(f"the tensor {min(names)} is missing{more}")

    def misshapen(self, name: str, got: Any, wanted: Any) -> ValueError:
        wanted = wanted if isinstance(wanted, str) else list(wanted)
        cause = f"{name} has shape {list(got)}, but {CONFIG}'s model needs {wanted}"
        return self.error(cause, name)

    def mistyped(self, name: str) -> ValueError:
        cause = f"{name} has type {self.describe(name)[0]}, but {CONFIG}'s model needs floats"
        return self.error(cause, name)


class InMemory(Tensors):
    """A file's tensors that someone else has read."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.path, self._state = Path("the state dict"), dict(state)
        self._files = dict.fromkeys(state, (self.path, None))
        self._absent = set()

    def __getitem__(self, name: str) -> Tensor:
        return self._state[name]

    def describe(self, name: str) -> tuple[str, list[int]]:
        tensor = self._state[name]
        kind = f"{'F' if tensor.is_floating_point() else 'I'}{8 * tensor.itemsize}"
        return kind, list(tensor.shape)


class Source:
    """A folder, or a hub repository, whose weights are fetched only once they are needed."""

    def __init__(self, name: str | os.PathLike[str], options: dict[str, Any]) -> None:
        """Takes the hub's options out of `options`."""
        self._options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
        self._subfolder = Path(options.pop("subfolder", None) or "")
        root, self._hub_id = Path(name).expanduser(), None
        if root.exists() and not root.is_dir():
            raise NotADirectoryError(f"{root} is a file; pass the checkpoint's folder")
        if not root.exists():
            if not (isinstance(name, str) and _HUB_ID.fullmatch(name)):
                raise FileNotFoundError(f"{root}: no such folder")
            self._hub_id = name
            root = self._download([CONFIG, GENERATION_CONFIG, INDEX, *SCHEME_FILES])
            self._options["revision"] = root.name  # the commit, which a push cannot change
        self.folder = root / self._subfolder

    def _download(self, wanted: Sequence[str], unwanted: Sequence[str] = ()) -> Path:
        allowed, ignored = (
            [str(self._subfolder / name) for name in names] for names in (wanted, unwanted)
        )
        options = {"allow_patterns": allowed, "ignore_patterns": ignored, **self._options}
        return Path(huggingface_hub.snapshot_download(str(self._hub_id), **options))

    def fetch_weights(self) -> None:
        if self._hub_id is not None:
            index = self.folder / INDEX
            shards = sorted({*read_index(index).values()}) if index.exists() else ["*.safetensors"]
            # Subfolders and "consolidated" files hold the same weights again, for other programs.
            self._download(shards, ["*/*", "consolidated*"])
