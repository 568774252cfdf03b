import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import ends, loop

from onednn_ops import Eltwise
from onednn_ops.nn import GroupedLinear


def test_is_a_linear_for_each_group(main_target):
    module = GroupedLinear(3, 16, 24, activation="gelu", device=main_target.device)
    x, offsets = torch.randn(9, 16, device=main_target.device), ends([4, 0, 5], main_target.device)
    got, want = module(x, offsets), loop(x, module.weight.mT, offsets, module.bias, F.gelu)
    torch.testing.assert_close(got, want)
    parameters = list(module.parameters())
    grads = [torch.autograd.grad(out.sum(), parameters) for out in (got, want)]
    torch.testing.assert_close(*grads)


def test_state_dict_and_initialisation():
    state = GroupedLinear(3, 400, 50, dtype=torch.float16).state_dict()
    assert {name: t.shape for name, t in state.items()} == {"weight": (3, 50, 400), "bias": (3, 50)}
    assert all(t.dtype == torch.float16 and 0.04 < t.abs().max() <= 0.0501 for t in state.values())
    assert list(GroupedLinear(3, 4, 5, bias=False).state_dict()) == ["weight"]


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def through_meta(module):
    built = GroupedLinear(2, 8, 8, activation=module.activation, device="meta")
    built.to_empty(device="cpu").load_state_dict(module.state_dict())
    return built


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save, through_meta],
)
def test_copies_agree_and_share_nothing(duplicate):
    module = GroupedLinear(2, 8, 8, activation=Eltwise("elu", 0.5))
    inputs = torch.randn(5, 8), ends([2, 3])
    want = module(*inputs)
    twin = duplicate(module)
    module.weight.data.zero_()
    assert torch.equal(twin(*inputs), want)


def test_bad_arguments_are_refused_at_construction():
    with pytest.raises(ValueError, match="in_features must not be negative"):
        GroupedLinear(2, -1, 4)
    with pytest.raises(ValueError, match="activation must be one of"):
        GroupedLinear(2, 4, 4, activation="swiglu")
