"""The largest inputs. Only real calls check them, so that a compiled graph gains no guard."""

from torch import Tensor

# Within these, an offset in bits and a count of tiles fit 64 bits.
MAX_LENGTH, MAX_ELEMENTS = 2**40, 2**48
# Groups and an MoE layer's rows are numbered in 32 bits, with room to step past the last.
MAX_GROUPS = MAX_SLOTS = 2**30


def check_count(name: str, count: int, unit: str, most: int) -> None:
    if count > most:
        raise ValueError(f"{name} has {count} {unit}, but the limit is 2^{most.bit_length() - 1}")


def check_size(name: str, tensor: Tensor) -> None:
    name = f"{name}, of shape {list(tensor.shape)},"
    for size in tensor.shape:
        check_count(name, size, "elements along a dimension", MAX_LENGTH)
    check_count(name, tensor.numel(), "elements", MAX_ELEMENTS)
