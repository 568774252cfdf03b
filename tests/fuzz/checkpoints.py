"""Damages a checkpoint. `load` must then name the file, or give the same weights as before."""

import atexit
import contextlib
import functools
import io
import json
import logging
import os
import re
import shutil
import tempfile
from logging import StreamHandler
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
from support.published import AWQ, FP8, GPTQ, MODELOPT, MXFP4, model_of
from support.publisher import publish

from onednn_ops import load, optimize, save
from onednn_ops.nn._packed_weight import PackedWeight

_WRITERS = {
    "own floats": ("mixtral", lambda model, to: save(optimize(model), to)),
    "own int4": ("qwen3_moe", lambda model, to: save(optimize(model, weights="int4"), to)),
    "own nvfp4": ("gpt_oss", lambda model, to: save(optimize(model, weights="nvfp4"), to)),
    "floats": ("mixtral", lambda model, to: model.save_pretrained(to, max_shard_size="40KB")),
    "one file": ("qwen3_moe", lambda model, to: model.save_pretrained(to)),
    "mxfp4": ("gpt_oss", functools.partial(publish, settings=MXFP4)),
    "fp8": ("qwen3_moe", functools.partial(publish, settings=FP8, shards=2)),
    "gptq": ("qwen3_moe", functools.partial(publish, settings=GPTQ)),
    "act-order": ("qwen3_moe", functools.partial(publish, settings=GPTQ | {"desc_act": True})),
    "modelopt": ("qwen3_moe", functools.partial(publish, settings=MODELOPT)),
    "awq": ("mixtral", functools.partial(publish, settings=AWQ, shards=2)),
}
_TYPES = [
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.uint16, torch.int32),
]
_ODD_VALUES = None, True, -1, 0, 1, 7, 0.5, 10**9, 2**70, "", "x", [], [0], [[]], {}, {"x": 1}


@contextlib.contextmanager
def _quietly():
    """Hides progress bars, and gives what transformers logs."""
    log = io.StringIO()
    with (
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.object(logging.getLogger("transformers"), "handlers", [StreamHandler(log)]),
    ):
        yield log


@functools.cache
def _original(layout):
    """The folder, and its model."""
    folder, (family, write) = Path(tempfile.mkdtemp()), _WRITERS[layout]
    atexit.register(shutil.rmtree, folder)
    experts = {"num_experts" if family == "qwen3_moe" else "num_local_experts": 3}
    with torch.random.fork_rng([]), _quietly():
        torch.manual_seed(0)
        write(model_of(family, 32, tie_word_embeddings=family == "qwen3_moe", **experts), folder)
        return folder, load(folder)


def _any_file(case, folder, pattern):
    path = case.choice(sorted(folder.glob(pattern)))
    case.notes.append(path.name)
    return path


def _damaged_json(case, text):
    """One entry, at any depth, is removed or given another value."""
    root = parent = json.loads(text)
    while True:
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        nested = [key for key in keys if parent[key] and isinstance(parent[key], (dict, list))]
        if not nested or case.chance(0.4):
            break
        parent = parent[case.choice(nested)]
    key = case.choice(keys)
    old = parent[key]
    if case.chance(0.2):
        del parent[key]
        case.notes.append(f"{key!r} is removed")
    else:
        near = [old - 1, old + 1, 2 * old] * 2 if isinstance(old, int) else []
        parent[key] = case.choice([*_ODD_VALUES, *near, parent[case.choice(keys)]])
        case.notes.append(f"{key!r} is {parent[key]!r:.80}, not {old!r:.80}")
    return json.dumps(root)


def truncate(case, folder):
    path = _any_file(case, folder, "*")
    size = path.stat().st_size
    os.truncate(path, case.choice([case.randrange(size), case.randrange(12), size - 2]))


def remove_a_file(case, folder):
    _any_file(case, folder, "*").unlink()


def flip_a_bit(case, folder):
    """Not among the values, which have no checksum."""
    path = _any_file(case, folder, case.choice(["*", "*.safetensors"]))
    content = bytearray(path.read_bytes())
    end = len(content) if path.suffix == ".json" else 8 + int.from_bytes(content[:8], "little")
    at = case.randrange(case.choice([8, 400, end, end, end]) if end > 400 else end)
    digits = [found.start() for found in re.finditer(rb"\d", content[:end])]
    at = case.choice([at, at, case.choice(digits)])
    content[at] ^= 1 << case.randrange(8)
    case.notes.append(f"byte {at}, in {bytes(content[max(at - 40, 0) : at + 20])}")
    path.write_bytes(content)


def edit_json(case, folder):
    path = _any_file(case, folder, case.choice(["*.json", "config.json"]))
    path.write_text(_damaged_json(case, path.read_text()))


def edit_a_header(case, folder):
    path = _any_file(case, folder, "*.safetensors")
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    metadata, name = header.get("__metadata__", {}), case.choice(sorted(header))
    if "onednn_ops" in metadata and case.chance(0.6):
        metadata["onednn_ops"] = _damaged_json(case, metadata["onednn_ops"])
    elif "dtype" in header[name] and case.chance(0.6):  # the same bytes, read as another type
        like = {"F32": "I32 U32", "I32": "F32 U32", "F16": "I16 U16", "U8": "I8 BOOL F8_E8M0"}
        header[name]["dtype"] = case.choice(like.get(header[name]["dtype"], "U8 F8_E5M2").split())
        case.notes.append(f"{name} is {header[name]['dtype']}")
    else:
        header = json.loads(_damaged_json(case, content[8:end]))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


def edit_a_tensor(case, folder):
    """Returns the stack in which one expert now has fewer scales: a sound file may have that."""
    path = _any_file(case, folder, "*.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    name = case.choice(sorted(name for name, tensor in tensors.items() if tensor.numel()))
    old = torch.atleast_1d(tensors.pop(name))
    dim = case.randrange(old.dim())
    changes = {
        "removed": None,
        "flattened": lambda: old.flatten(),
        "given a dimension": lambda: old.unsqueeze(dim),
        "reshaped": lambda: old.view(old.shape[::-1]),
        "cut": lambda: old.narrow(dim, 0, case.choice([0, 1, old.shape[dim] // 2])),
        "doubled": lambda: torch.cat([old, old], dim),
        "a scalar": lambda: old.flatten()[0],
        "retyped": lambda: old.to(case.choice(_TYPES)),
    }
    change = case.choice([*changes, "removed", "retyped", "retyped"])
    if name.endswith("_extra_state") and case.chance(0.7):
        text = _damaged_json(case, bytes(old.tolist())).encode()
        tensors[name] = torch.tensor(list(text), dtype=torch.uint8)
    elif changes[change]:
        tensors[name] = new = changes[change]().contiguous()
        case.notes.append(f"{name} is {change}: {list(new.shape)} {new.dtype}")
    else:
        case.notes.append(f"{name} is removed")
    safetensors.torch.save_file(tensors, path, metadata)
    expert = re.fullmatch(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\..*scale.*", name)
    if expert and 0 < tensors.get(name, old).numel() < old.numel():
        return f"{expert[1]}.{'down' if expert[2] == 'down' else 'gate_up'}_proj"
    return None


_DAMAGES = {truncate: 1, remove_a_file: 0.3, flip_a_bit: 3, edit_json: 5}
_DAMAGES |= {edit_a_header: 3, edit_a_tensor: 5}


def _weights(model):
    """Each one's values, and its block if it is packed."""
    return {
        name: (t.dequantize(), t.block) if isinstance(t, PackedWeight) else (t, None)
        for name, t in model.state_dict().items()
    }


def _assert_same_weights(model, original, log, regrouped):
    got, want = _weights(model), _weights(original)
    # transformers warns of tensors that the configuration has no place for.
    lost = set() if "UNEXPECTED" in log else want.keys() - got.keys()
    assert not lost, f"it loaded without {min(lost)}"
    for name, (tensor, block) in got.items():
        before, block_before = want[name]
        assert (tensor.shape, tensor.is_floating_point()) == (before.shape, True), name
        # A sound file may hold a tensor in another float type, which rounds it. And nothing in it
        # tells two blocks of 32 from one of 33 and one of 31.
        close = torch.isclose(tensor.double(), before.double(), 2**-8, 2**-24).all()
        cast = torch.equal(tensor.double(), before.to(tensor.dtype).double())
        has_other_blocks = block != block_before or name == regrouped
        assert close or cast or has_other_blocks, f"{name} loaded with other values"


def load_damaged(case):
    layout, damage = case.choice(list(_WRITERS)), case.weighted(_DAMAGES)
    case.notes.append(f"{layout}: {damage.__name__}")
    source, original = _original(layout)
    with tempfile.TemporaryDirectory() as temporary:
        folder = shutil.copytree(source, Path(temporary, "damaged"))
        regrouped = damage(case, folder)
        try:
            with _quietly() as log:
                model = load(folder)
        except (ValueError, FileNotFoundError) as error:
            if not re.search(rf"{folder}[^:]*: \S|No such file.*{folder}/", str(error)):
                raise AssertionError(f"the error names no file and cause: {error}") from error
            case.ran.add("refused")
            return
    case.ran.add("loaded")
    _assert_same_weights(model, original, log.getvalue(), regrouped)
