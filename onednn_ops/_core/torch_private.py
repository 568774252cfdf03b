"""Every private name of torch's that the operators use, each with a public fallback.

If torch renames one, calls take a slower way to the same results.
"""

import contextlib
import os
import pkgutil
import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import starmap
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler


def _resolve(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


def _find(name: str, fallback: Any = None) -> Any:
    return fallback if os.environ.get("ONEDNN_OPS_TEST_FALLBACKS") else _resolve(name, fallback)


def _possibly() -> bool:
    """The fallback for a question whose "no" only allows a faster path."""
    return True


def _never(*_: object) -> bool:
    return False


# What is in force on this thread

has_dispatch_mode: Callable[[], int] = _find("torch:_C._len_torch_dispatch_stack", _possibly)
may_autocast: Callable[[], bool] = _find("torch:_C._is_any_autocast_enabled", _possibly)
may_transform: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", _possibly)
_has_function_mode = _find("torch:_C._is_torch_function_mode_enabled", _possibly)
_KNOWS_DUAL_LEVEL = _find("torch.autograd.forward_ad:_current_level") is not None
_PROBE = torch.empty(0, device="cpu")
_KNOWS_PROFILER = _find("torch.autograd.profiler:_is_profiler_enabled") is not None
is_mkldnn_enabled: Callable[[], bool] = _find(
    "torch:_C._get_mkldnn_enabled", lambda: torch.backends.mkldnn.enabled
)


def is_forward_mode() -> bool:
    if _KNOWS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return forward_ad.unpack_dual(_PROBE).primal is not _PROBE  # within a level, it is a view


def may_be_profiling() -> bool:
    return not _KNOWS_PROFILER or profiler._is_profiler_enabled


def is_transformed() -> bool:
    """Whether torch.func or forward mode is known to be in force."""
    under_torch_func = may_transform is not _possibly and may_transform()
    return under_torch_func or is_forward_mode()


def is_plain_eager() -> bool:
    """Whether nothing is in force that could change a call, and that a tensor guard misses."""
    return (_KNOWS_DUAL_LEVEL and _KNOWS_PROFILER) and not (
        forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
        or _has_function_mode()
        or may_autocast()
        or has_dispatch_mode()
    )


# Skipping the dispatcher

_keys_of = _find("torch:_C._dispatch_keys")
_keys_of_thread = _find("torch:_C._dispatch_tls_local_include_set")
_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")
_PLAIN_KEY_NAMES = ["BackendSelect", "ADInplaceOrView"]
_PLAIN_KEY_NAMES += [
    f"{k}{d}" for k in ("", "Autograd", "Autocast") for d in ("CPU", "CUDA", "XPU")
]
_PLAIN_KEYS = (
    reduce(
        or_,
        (torch.DispatchKeySet(getattr(torch.DispatchKey, k)).raw_repr() for k in _PLAIN_KEY_NAMES),
    )
    if _find("torch:DispatchKeySet.raw_repr")
    else 0
)


def dispatch_is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the dispatcher would only call the real kernel, which doubles a small call's cost.

    Tracers, torch.func, subclasses, meta tensors and lazy negation each add a dispatch key.
    """
    if not (_PLAIN_KEYS and _keys_of and _keys_of_thread):
        return False
    keys = reduce(or_, (_keys_of(t).raw_repr() for t in tensors), _keys_of_thread().raw_repr())
    return not keys & ~_PLAIN_KEYS


def tensor_guard(
    tensors: Sequence[Tensor], sizes: list[Any], strides: list[Any]
) -> Callable[..., bool]:
    """Dynamo's test that tensors have these classes, types, dispatch keys, sizes and strides.

    It takes a tenth of the time that Python needs to read them. A size of None matches any.
    """
    if _TensorGuards is None:
        return _never
    ids = list(map(id, tensors))
    if len(set(ids)) == len(ids):
        return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    # It refuses a tensor that comes twice, as x does when it is its own residual.
    each = [tensor_guard([t], [sizes[i]], [strides[i]]) for i, t in enumerate(tensors)]
    return lambda *given: all(check(t) for check, t in zip(each, given, strict=True))


# Autograd

any_requires_grad: Callable[..., bool] = _find(
    "torch:_C._any_requires_grad", lambda *tensors: any(t.requires_grad for t in tensors)
)
_unwrap_dead = _find("torch._functorch.utils:unwrap_dead_wrappers")
_keeps_graph = _find("torch:_C._autograd._get_current_graph_task_keep_graph", _possibly)
_after_backward = _find(
    "torch.autograd:Variable._execution_engine.queue_callback",
    partial(setattr, threading.local(), "callback"),  # keeps it until the thread's next one
)


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its argument binding and torch.func support, which take 15 us."""
    return super(torch.autograd.Function, function).apply if _unwrap_dead else function.apply


def apply_function(function: Any, *args: Any) -> Any:
    if not _unwrap_dead or may_transform():
        return function.apply(*args)
    return bare_apply(function)(*_unwrap_dead(args))


def is_last_use_of_saved(ctx: Any, index: int) -> bool:
    """Whether no later backward pass, and no saved-tensor hook, can see this saved tensor."""
    if _keeps_graph() or not hasattr(ctx, "_raw_saved_tensors"):
        return False
    return getattr(ctx._raw_saved_tensors[index], "unpack_hook", True) is None


def keep_until_backward_ends(value: object) -> None:
    """Autograd drops its callbacks when the running pass has ended, or has failed."""
    _after_backward(lambda: value)


# Devices


def allocator(device: torch.device) -> Callable[[Sequence[Any]], list[Tensor]]:
    """Makes a tensor for each (shape, strides, dtype). Inductor's allocators take half the time."""
    quick = _find(f"torch:_C._dynamo.guards._empty_strided_{device.type}")
    # They allocate on the current device.
    current = type(None) if device.type == "cpu" else _find(f"torch:_C._{device.type}_getDevice")
    index = device.index

    def allocate(layouts: Sequence[Any]) -> list[Tensor]:
        if quick and current and current() == index:
            return list(starmap(quick, layouts))
        return [torch.empty_strided(*new, dtype=dtype, device=device) for *new, dtype in layouts]

    return allocate


def stream_reader(device: torch.device) -> Callable[[], int]:
    """Gives the address of the device's current SYCL queue or CUDA stream."""
    if read := _find(f"torch:_C._{device.type}_getCurrentRawStream"):
        return partial(read, device.index)
    handle = "sycl_queue" if device.type == "xpu" else "cuda_stream"
    return lambda: getattr(torch.get_device_module(device).current_stream(device), handle)


# torch's own kernels. Where one of these is missing, ours run.

without_views_tracked = _find("torch:_C._AutoDispatchBelowADInplaceOrView", torch.no_grad)
has_amx: Callable[[], bool] = _find("torch.cpu:_is_amx_tile_supported", _possibly)
_has_avx512_bf16 = _find("torch.cpu:_is_avx512_bf16_supported")
_has_kernel = _find("torch:_C._dispatch_has_kernel_for_dispatch_key", _never)
_mkldnn_has_bf16 = _find("torch:ops.mkldnn._is_mkldnn_bf16_supported")
fused_linear = _find("torch:ops.mkldnn._linear_pointwise")
grouped_mm = _find("torch:_grouped_mm", getattr(torch.nn.functional, "grouped_mm", None))


def multiplies_bf16() -> bool:
    """Whether torch's CPU GEMM uses bf16 instructions. ONEDNN_MAX_CPU_ISA may forbid that."""
    if not (_has_avx512_bf16 and _mkldnn_has_bf16):
        return False
    return bool((has_amx() or _has_avx512_bf16()) and _mkldnn_has_bf16())


def has_xpu_grouped_mm() -> bool:
    return bool(grouped_mm and _has_kernel("aten::_grouped_mm", "XPU"))


# Tensor subclasses. These have no public names, and without them only packed weights fail.

no_torch_function = _resolve("torch:_C._disabled_torch_function_impl")
new_wrapper = _resolve("torch:Tensor._make_wrapper_subclass")
without_torch_function = _resolve("torch:_C.DisableTorchFunctionSubclass")


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of one of torch.ops writes."""
    written: list[Any] = []
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, list) else [value]
    return written


# Profiling, tracing and compiling

is_jit_tracing = _resolve("torch.jit:is_tracing", _never)  # public, but torch.jit is being removed
_RecordFunctionFast = _find("torch:_C._profiler._RecordFunctionFast")
# This has no public name yet. Without it, a QTensor cannot be an input of torch.export.
pytree = _resolve("torch.utils._pytree", _resolve("torch.utils.pytree"))
# The classes that stand for plain tensors while torch traces.
TRACED_TENSORS = tuple(
    found
    for name in ("fake_tensor:FakeTensor", "functional_tensor:FunctionalTensor")
    if (found := _find(f"torch._subclasses.{name}"))
)


def record_mm(m: int, n: int, k: int) -> None:
    """The profiler counts FLOPs only for a few of torch's operators, so record an empty mm."""
    a, b = torch.empty(m, k, device="meta"), torch.empty(k, n, device="meta")
    with (
        _RecordFunctionFast("aten::mm", [a, b])
        if _RecordFunctionFast
        else contextlib.nullcontext(torch.mm(a, b))
    ):
        pass


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """The default backend of torch.compile."""
    if wrapper := _find("torch:_TorchCompileInductorWrapper"):
        return wrapper(mode, options, None)
    return lambda module, _: torch.compile(module, mode=mode, options=options)


def autocast_nodes() -> tuple[Any, Any] | None:
    """The functions by which Dynamo's graphs enter and leave autocast."""
    enter, leave = (_find(f"torch.amp.autocast_mode:_{end}_autocast") for end in ("enter", "exit"))
    return (enter, leave) if enter and leave else None


def was_written(tensor: Tensor) -> bool:
    return getattr(tensor, "_version", 1) > 0
