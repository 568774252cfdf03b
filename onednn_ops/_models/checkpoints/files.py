"""Finds and reads a checkpoint's files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from torch import Tensor

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Older GPTQ and AWQ checkpoints describe their scheme in a file of its own.
SCHEME_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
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
def blaming(path: Path) -> Iterator[None]:
    """Around transformers, which meets a bad setting with any kind of error, and names no file."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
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


class Tensors(Mapping[str, Tensor]):
    """The tensors of all shards. Each is read when it is asked for, into memory of its own."""

    def __init__(self, folder: Path, open_files: ExitStack) -> None:
        self.folder, self.path = folder, self._entry_file(folder)
        listed = read_index(self.path) if self.path.name == INDEX else {}
        self.metadata: dict[str, str] = {}
        self._files: dict[str, tuple[Path, Any]] = {}
        for shard in sorted(set(listed.values())) or [self.path.name]:
            path = folder / shard
            if not path.is_file():
                raise FileNotFoundError(f"{path}: missing, though {INDEX} lists it")
            try:
                # A mapped file would count twice in memory, and break the model if rewritten.
                file = open_files.enter_context(safetensors.safe_open(path, "pt", backend="pread"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path}: truncated, or not safetensors: {error}") from error
            self.metadata |= file.metadata() or {}
            names = file.keys()
            self._files |= {
                name: (path, file) for name in names if listed.get(name, shard) == shard
            }
        for name, shard in listed.items():
            if name not in self._files:
                raise ValueError(f"{folder / shard}: the tensor {name} is missing")

    @staticmethod
    def _entry_file(folder: Path) -> Path:
        for name in WEIGHTS, INDEX:
            if (folder / name).is_file():
                return folder / name
        others = [path for path in folder.glob("[!.]*.safetensors") if "-of-" not in path.name]
        if len(others) != 1:
            raise FileNotFoundError(
                f"{folder}: it has neither {WEIGHTS} nor {INDEX}. Pickled weights are never read"
            )
        return others[0]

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

    def describe(self, name: str) -> tuple[str, list[int]]:
        """The type, as safetensors names it, and the shape."""
        unread = self._files[name][1].get_slice(name)
        return unread.get_dtype(), unread.get_shape()

    def error(self, cause: str, name: str | None = None) -> ValueError:
        """Names the file that holds the tensor `name`, or else the one that should list it."""
        return ValueError(f"{self._files[name][0] if name in self._files else self.path}: {cause}")

    def missing(self, *names: str) -> ValueError:
        more = f", as are {len(names) - 1} more" if names[1:] else ""
        return self.error(f"the tensor {min(names)} is missing{more}")

    def misshapen(self, name: str, got: Any, wanted: Any) -> ValueError:
        cause = f"{name} has shape {list(got)}, but {CONFIG}'s model needs {list(wanted)}"
        return self.error(cause, name)

    def mistyped(self, name: str) -> ValueError:
        cause = f"{name} has type {self.describe(name)[0]}, but {CONFIG}'s model needs floats"
        return self.error(cause, name)


class Source:
    """A folder, or a hub repository, whose weights are fetched only once they are needed."""

    def __init__(self, folder_or_hub_id: str | os.PathLike[str]) -> None:
        self.folder, self._hub_id = Path(folder_or_hub_id).expanduser(), None
        if self.folder.is_dir():
            return
        if self.folder.exists():
            raise NotADirectoryError(f"{self.folder} is a file; pass the checkpoint's folder")
        if not (isinstance(folder_or_hub_id, str) and _HUB_ID.fullmatch(folder_or_hub_id)):
            raise FileNotFoundError(f"{self.folder}: no such folder")
        self._hub_id = folder_or_hub_id
        self._download(allow_patterns=[CONFIG, GENERATION_CONFIG, INDEX, *SCHEME_FILES])

    def _download(self, **options: Any) -> None:
        self.folder = Path(huggingface_hub.snapshot_download(str(self._hub_id), **options))

    @contextmanager
    def tensors(self) -> Iterator[Tensors]:
        if self._hub_id is not None:
            index = self.folder / INDEX
            # Subfolders and "consolidated" files hold the same weights again, for other programs.
            self._download(
                revision=self.folder.name,
                allow_patterns=sorted({*read_index(index).values()})
                if index.exists()
                else "*.safetensors",
                ignore_patterns=["*/*", "consolidated*"],
            )
        with ExitStack() as open_files:
            yield Tensors(self.folder, open_files)
