import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import ends, loop, planned_copies
from torch.utils.checkpoint import checkpoint

from onednn_ops import Eltwise
from onednn_ops.nn import GroupedLinear, InnerProduct, Linear, PReLU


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


def test_linear_is_torchs(main_target):
    device, modules = main_target.device, []
    for kind in Linear, torch.nn.Linear:
        torch.manual_seed(1)
        modules.append(kind(16, 24, True, device, torch.float32))
    ours, stock = modules
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert repr(ours) == repr(stock)
    stock.reset_parameters()
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 5, 16, device=device)
    grads = [torch.autograd.grad(m(input=x).square().sum(), [*m.parameters()]) for m in modules]
    torch.testing.assert_close(*grads)
    torch.nn.Linear(4, 5, bias=False).load_state_dict(Linear(4, 5, bias=False).state_dict())


def test_inner_product_is_flatten_linear_and_activation(main_target):
    module = InnerProduct((4, 10, 10), 50, activation="tanh", device=main_target.device)
    assert all(0.04 < p.abs().max() <= 0.05 for p in module.parameters())
    x = torch.randn(5, 4, 10, 10, device=main_target.device)
    want = F.linear(x.flatten(1), module.weight.flatten(1), module.bias).tanh()
    torch.testing.assert_close(module(x), want)
    module.to(memory_format=torch.channels_last)
    with planned_copies() as copies:
        torch.testing.assert_close(module(x.to(memory_format=torch.channels_last)), want)
    assert not copies
    assert InnerProduct(7, 3).weight.shape == (3, 7)


ELU = Eltwise("elu", 0.5)
# How to build each module on a device, and how to make its inputs.
MODULES = {
    "GroupedLinear": (
        lambda device: GroupedLinear(2, 8, 8, activation=ELU, device=device),
        lambda: (torch.randn(5, 8), ends([2, 3])),
    ),
    "Linear": (
        lambda device: Linear(8, 8, activation=ELU, device=device),
        lambda: (torch.randn(5, 8),),
    ),
    "InnerProduct": (
        lambda device: InnerProduct((2, 4), 8, activation=ELU, device=device),
        lambda: (torch.randn(5, 2, 4),),
    ),
}
each_module = pytest.mark.parametrize(("build", "sample"), MODULES.values(), ids=MODULES)


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@each_module
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_agree_and_share_nothing(build, sample, duplicate):
    module, inputs = build("cpu"), sample()
    want = module(*inputs)
    twin = duplicate(module)
    module.weight.data.zero_()
    assert torch.equal(twin(*inputs), want)
    assert not torch.equal(module(*inputs), want)


@each_module
def test_built_on_the_meta_device_and_then_loaded(build, sample):
    module, late, inputs = build("cpu"), build("meta"), sample()
    assert late(*(t.to("meta") for t in inputs)).shape == (5, 8)
    late.to_empty(device="cpu").load_state_dict(module.state_dict())
    assert torch.equal(late(*inputs), module(*inputs))


@each_module
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(build, sample, reentrant):
    module, (x, *rest) = build("cpu"), sample()
    leaves = [x.requires_grad_(), *module.parameters()]
    want = torch.autograd.grad(module(x, *rest).sum(), leaves)
    checkpoint(module, x, *rest, use_reentrant=reentrant).sum().backward()
    assert all(map(torch.equal, (t.grad for t in leaves), want))


@each_module
def test_four_threads_share_a_module(build, sample):
    module, batches = build("cpu"), [sample() for _ in range(40)]
    want = [module(*inputs) for inputs in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda inputs: module(*inputs), batches), want))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GroupedLinear(2, -1, 4), "in_features must not be negative"),
        (lambda: GroupedLinear(2, 4, 4, activation="swiglu"), "activation must be one of"),
        (lambda: Linear(4, -1), "out_features must not be negative"),
        (lambda: Linear(4, 4, activation="swiglu"), "activation must be one of"),
        (lambda: InnerProduct((4, -1), 4), r"in_shape\[1\] must not be negative"),
        (lambda: InnerProduct((), 4), "1 to 4 sizes"),
        (lambda: InnerProduct((1, 2, 3, 4, 5), 4), "1 to 4 sizes"),
    ],
)
def test_bad_arguments_are_refused_at_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Linear(8 / 2, 4), "in_features"),
        (lambda: Linear(4, (2, 2)), "out_features"),
        (lambda: GroupedLinear(None, 4, 4), "groups"),
        (lambda: InnerProduct((4, 2.0), 4), r"in_shape\[1\]"),
        (lambda: PReLU("4"), "num_parameters"),
    ],
)
def test_a_size_that_is_no_integer_is_named(build, name):
    with pytest.raises(TypeError, match=f"{name} must be an integer"):
        build()
