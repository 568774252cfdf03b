"""Writes checkpoints as their publishers do, from random bits, and decodes them by itself.

Each scheme maps a float weight's name and shape to its tensors and to the values they stand for.
"""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_bits(dtype, *shape):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def nibble(words, place):
    return (words.astype(np.int64) >> 4 * place) & 15


def mxfp4(name, shape, settings):
    experts, k, n = shape
    blocks = random_bits(torch.uint8, experts, n, k // 32, 16)
    scales = torch.randint(119, 123, (experts, n, k // 32), dtype=torch.uint8)
    i = np.arange(k)
    codes = nibble(blocks.numpy()[..., i // 32, i % 32 // 2], i % 2)
    values = E2M1[codes] * 2.0 ** (scales.numpy()[..., i // 32] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.swapaxes(1, 2)


def fp8(name, shape, settings):
    (n, k), (rows, columns) = shape, settings["weight_block_size"]
    codes = random_bits(torch.uint8, n, k)
    codes[codes & 127 == 127] = 0  # NaN
    bits = codes.numpy().astype(np.int64)
    exponent, fraction = bits >> 3 & 15, (bits & 7) / 8
    values = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
    scales = (0.1 + torch.rand(-(-n // rows), -(-k // columns))) / 1000
    scales = scales.to(getattr(torch, settings.get("scales", "float32")))
    spread = scales.float().numpy()[np.arange(n)[:, None] // rows, np.arange(k) // columns]
    tensors = {name: codes.view(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    return tensors, np.where(bits >> 7, -values, values) * spread


def groups_of(shape, settings):
    """Each input's group, and random zero points and scales."""
    (n, k), size = shape, settings["group_size"]
    group = np.arange(k) // (k if size == -1 else size)
    count = int(group[-1]) + 1
    return group, random_bits(torch.int32, count, n // 8), (torch.rand(count, n) / 50).half()


def gptq(name, shape, settings):
    (n, k), (group, zeros, scales) = shape, groups_of(shape, settings)
    words, i, j = random_bits(torch.int32, k // 8, n), np.arange(k), np.arange(n)[:, None]
    zero = nibble(zeros.numpy()[group, j // 8], j % 8)
    if settings.get("checkpoint_format") != "gptq_v2":
        zero = np.where(zero == 15, 0, zero + 1)
    values = (nibble(words.numpy()[i // 8, j], i % 8) - zero) * scales.numpy()[group, j]
    tensors = {"qweight": words, "qzeros": zeros, "scales": scales}
    tensors |= {"g_idx": torch.tensor(group).int(), "bias": torch.zeros(n).half()}
    return {name.removesuffix("weight") + part: t for part, t in tensors.items()}, values


def awq(name, shape, settings):
    (n, k), (group, zeros, scales) = shape, groups_of(shape, settings)
    words, i, j = random_bits(torch.int32, k, n // 8), np.arange(k), np.arange(n)[:, None]
    place = j % 8 // 2 + 4 * (j % 2)
    steps = nibble(words.numpy()[i, j // 8], place) - nibble(zeros.numpy()[group, j // 8], place)
    tensors = {"qweight": words, "qzeros": zeros, "scales": scales}
    named = {name.removesuffix("weight") + part: t for part, t in tensors.items()}
    return named, steps * scales.numpy()[group, j]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_weights(folder, tensors, shards=1):
    """Neighbouring tensors go to different shards."""
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def publish(model, folder, settings, shards=1, only=None):
    """Returns the file's tensors, and the float ones that they stand for."""
    model.save_pretrained(folder)
    scheme = {"mxfp4": mxfp4, "fp8": fp8, "gptq": gptq, "awq": awq}[settings["quant_method"]]
    only = only or (r"experts\.\w+_proj$" if scheme is mxfp4 else r"(_proj\w*|\.w\d)\.weight$")
    tensors, decoded = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if re.search(only, name):
            packed, values = scheme(name, tensor.shape, settings)
            decoded[name] = torch.tensor(values).float().contiguous()
            tensors = packed | tensors
        else:
            tensors[name] = decoded[name] = tensor.clone()
    write_weights(folder, tensors, shards)
    edit_json(folder / "config.json", quantization_config=settings)
    return tensors, decoded
