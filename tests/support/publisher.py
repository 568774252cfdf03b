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


def nibble(words, place, bits=4):
    return (words.astype(np.int64) >> bits * place) & (2**bits - 1)


def e4m3(codes):
    bits = codes.numpy().astype(np.int64)
    exponent, fraction = bits >> 3 & 15, (bits & 7) / 8
    values = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - 7)
    return np.where(bits >> 7, -values, values)


def fp4(n, k):
    codes, i = random_bits(torch.uint8, n, k // 2), np.arange(k)
    return codes, E2M1[nibble(codes.numpy()[:, i // 2], i % 2)]


def mxfp4(name, shape, settings):
    experts, k, n = shape
    blocks = random_bits(torch.uint8, experts, n, k // 32, 16)
    scales = torch.randint(119, 123, (experts, n, k // 32), dtype=torch.uint8)
    i = np.arange(k)
    codes = nibble(blocks.numpy()[..., i // 32, i % 32 // 2], i % 2)
    values = E2M1[codes] * 2.0 ** (scales.numpy()[..., i // 32] - 127.0)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.swapaxes(1, 2)


def fp8(name, shape, settings):
    """In blocks, or with one scale. A stack keeps its module's layout."""
    *stack, n, k = shape
    rows, columns = block = settings.get("weight_block_size") or (n, k)
    codes = random_bits(torch.uint8, *shape)
    codes[codes & 127 == 127] = 0  # NaN
    scales = (0.1 + torch.rand(*stack, -(-n // rows), -(-k // columns))) / 1000
    scales = scales.to(getattr(torch, settings.get("scales", "float32")))
    spread = scales.float().numpy()[..., np.arange(n)[:, None] // rows, np.arange(k) // columns]
    scale_name = settings.get("scale_name", lambda name: f"{name}_scale_inv")(name)
    stored = scales.view(stack) if block == (n, k) else scales
    return {name: codes.view(torch.float8_e4m3fn), scale_name: stored}, e4m3(codes) * spread


def deepseek_fp4(name, shape, settings):
    (n, k), (codes, values) = shape, fp4(*shape)
    scales = torch.randint(119, 123, (n, k // 32), dtype=torch.uint8)
    tensors = {name: codes.view(torch.int8)}
    tensors[name.removesuffix("weight") + "scale"] = scales.view(torch.float8_e8m0fnu)
    return tensors, values * 2.0 ** (scales.numpy()[:, np.arange(k) // 32] - 127.0)


def modelopt(name, shape, settings):
    """Every projection has a tensor scale of its own."""
    (n, k), (codes, values) = shape, fp4(*shape)
    scales, whole = (
        torch.randint(90, 127, (n, k // 16), dtype=torch.uint8),
        (1 + torch.rand(())) / 2e4,
    )
    tensors = {
        name: codes,
        f"{name}_scale": scales.view(torch.float8_e4m3fn),
        f"{name}_scale_2": whole,
    }
    tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(())
    return tensors, values * e4m3(scales)[:, np.arange(k) // 16] * whole.item()


def groups_of(shape, settings):
    """Each input's group, and random zero points and scales."""
    (n, k), size, bits = shape, settings["group_size"], settings["bits"]
    group = np.arange(k) // (k if size == -1 else size)
    count = int(group[-1]) + 1
    scales = (torch.rand(count, n) / 50 / 2 ** (bits - 4)).half()
    return group, random_bits(torch.int32, count, n * bits // 32), scales


def gptq(name, shape, settings):
    (n, k), (group, zeros, scales) = shape, groups_of(shape, settings)
    bits, each = settings["bits"], 32 // settings["bits"]
    if settings.get("desc_act") and not settings.get("static_groups"):
        group = group[torch.randperm(k)]
    words, i, j = random_bits(torch.int32, k // each, n), np.arange(k), np.arange(n)[:, None]
    zero = nibble(zeros.numpy()[group, j // each], j % each, bits)
    if "autoround_version" in settings:
        zero = zero + 1
    elif settings.get("checkpoint_format") != "gptq_v2":
        zero = np.where(zero == 2**bits - 1, 0, zero + 1)
    values = (nibble(words.numpy()[i // each, j], i % each, bits) - zero) * scales.numpy()[group, j]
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


def publish(model, folder, settings, shards=1, only=None, encode=None, before=None):
    """Returns the file's tensors, and the float ones that they stand for.

    `encode` stands in for the settings' scheme, and `before` for the float tensors' usual layout.
    """
    model.save_pretrained(folder)
    schemes = {"mxfp4": mxfp4, "fp8": fp8, "gptq": gptq, "awq": awq, "modelopt": modelopt}
    scheme = encode or schemes[settings["quant_method"]]
    only = only or (r"experts\.\w+_proj$" if scheme is mxfp4 else r"(_proj\w*|\.w\d)\.weight$")
    floats, tensors, decoded = load_file(folder / "model.safetensors"), {}, {}
    for name, tensor in (before(floats) if before else floats).items():
        if re.search(only, name):
            packed, values = scheme(name, tensor.shape, settings)
            decoded[name] = torch.tensor(values).float().contiguous()
            tensors = packed | tensors
        else:
            tensors[name] = decoded[name] = tensor.clone(memory_format=torch.contiguous_format)
    write_weights(folder, tensors, shards)
    edit_json(folder / "config.json", quantization_config=settings)
    return tensors, decoded
