"""Random operands, on the CPU: floats, bytes, and QTensors by `quantize` or by hand."""

import torch
from support import FLOATS
from support.quantized import BYTES, E4M3, elements, uneven

from onednn_ops import QTensor, quantize
from onednn_ops._core.formats import E8M0, FORMATS, count_blocks

_BLOCK_SIDES = 1, 1, 1, -1, -1, 2, 3, 8, 16, 32, 32, 64, 128


def any_block(case):
    return case.choice(_BLOCK_SIDES), case.choice(_BLOCK_SIDES)


def plain(case, shape, dtype, exponent=0):
    if not dtype.is_floating_point:
        return elements(shape, dtype)
    return case.with_specials(torch.randn(shape) * 2.0**exponent).to(dtype)


def in_a_format(case, source):
    format, block = case.choice(list(FORMATS)), any_block(case) if case.chance(0.3) else None
    case.notes.append(f"quantized to {format}, {block=}")
    turned = source.dim() > 1 and case.chance(0.5)
    source = (source.mT if turned else source).to(case.target.device)
    result = quantize(source, format, block=block).to("cpu")
    return result.mT if turned else result


def _by_hand(case, shape):
    dtype, block = case.choice([*BYTES, torch.int8, case.choice(FLOATS)]), any_block(case)
    counts = case.broadcast(shape[:-2])
    counts += [count_blocks(shape[dim], block[dim]) for dim in (-2, -1)[-len(shape) :]]
    scale = zero_point = tensor_scale = None
    if case.chance(0.75):
        scale, kind = torch.rand(counts) / 8 + 1 / 32, case.choice([*FLOATS, E4M3, E8M0])
        if kind != E8M0 and case.chance(0.2):
            scale *= torch.randint(-1, 2, counts)
        scale = scale.to(kind)
    if case.chance(0.5):
        kind = case.choice([torch.uint8, torch.int8, torch.int32, torch.int64])
        reach = 4 if dtype.is_floating_point else case.choice([100, 300])
        own = counts if scale is None or case.chance(0.5) else []
        zero_point = torch.randint(-reach * kind.is_signed, reach, own).to(kind)
    if case.chance(0.25):
        tensor_scale = torch.rand(shape[:-2]) + 0.5
    case.notes.append(f"a QTensor by hand, {block=}")
    data = plain(case, shape, dtype)
    return QTensor(data, scale, zero_point, block=block, tensor_scale=tensor_scale)


def _operand(case, kind, shape, exponent, unread):
    if kind == "by hand":
        return _by_hand(case, shape)
    if kind == "bytes":
        return plain(case, shape, case.choice(BYTES))
    source = case.with_specials(uneven(*shape) * 2.0**exponent)
    if unread is not None and case.chance(0.5):
        source[unread] = torch.nan
    return source.to(case.dtype) if kind == "float" else in_a_format(case, source)


def pair(case, shapes, low_precision, unread=(None, None)):
    """A product's operands. `unread` indexes what must reach no result, and so may be NaN."""
    kinds = ["float", "float"]
    while low_precision and kinds == ["float", "float"]:
        kinds = [
            case.weighted({"float": floats, "format": 4, "by hand": 2, "bytes": 1})
            for floats in (7, 1)
        ]
    exponents = [0, 0]
    if case.chance(0.15):
        # Subnormal or huge values. In a format, only the other operand is of ordinary size.
        tiny, huge = (-16, 5) if case.dtype == torch.float16 else (-case.randint(50, 135), 40)
        exponents = case.sample([tiny, 0, huge][: 2 if low_precision else 3], 2)
        if low_precision and case.chance(0.3):
            exponents = [huge if exponent else 0 for exponent in exponents]
        case.notes.append(f"{exponents=}")
    return [_operand(case, *each) for each in zip(kinds, shapes, exponents, unread, strict=True)]
