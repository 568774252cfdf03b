"""Where a build reads and writes, and the steps that every library is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .steps import Step

COMPILE = ["-std=c++17", "-O3", "-Wall", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]


@dataclass(frozen=True)
class Tree:
    sources: Path
    objects: Path
    libraries: Path
    relocatable: bool = False  # the libraries go into a wheel, so they name no folder of this machine

    def __post_init__(self) -> None:
        for name in "sources", "objects", "libraries":  # ninja runs in a folder of its own
            object.__setattr__(self, name, getattr(self, name).absolute())

    def compile(self, name: str, command: Sequence[str], source: str) -> Step:
        words = [*command, f"-I{self.sources}", str(self.sources / source)]
        return Step(self.objects / name, words, compiles=True)

    def link(
        self, name: str, linker: Sequence[str], objects: Sequence[Step], flags: Sequence[str]
    ) -> Step:
        words = [*linker, "-shared", *(str(step.output) for step in objects), *flags]
        return Step(self.libraries / f"libonednn_ops_{name}.so", words, objects)
