"""Every private or version-dependent name of torch, each with a fallback on its public API.

A torch that lacks one costs speed, never the import. `_TS3D_FALLBACKS=1` in the environment makes
all of them look missing, so that the fallbacks can be tested. The attributes that every pickled
`nn.Module` holds (`_modules`, `_forward_hooks` and the like) count as public.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import torch
from torch import Tensor, distributed, nn
from torch.autograd import forward_ad

VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
FALLBACKS_FORCED = os.environ.get("_TS3D_FALLBACKS") == "1"


def _find(path: str, root: object = torch) -> Any:
    """The attribute at a dotted path, or None."""
    if FALLBACKS_FORCED:
        return None
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


# What the compiled modules are given; see csrc/core/tensors.h.

dlpack_exchange = _find("Tensor.__dlpack_c_exchange_api__")


def _public_stream_handle(device: int) -> int:
    if torch.compiler.is_dynamo_compiling():  # whose streams have no handle
        return torch.compiler.disable(_public_stream_handle)(device)
    if VERSION >= (2, 11):  # several times quicker
        return torch.accelerator.current_stream(device).native_handle  # type: ignore[attr-defined]
    return torch.cuda.current_stream(device).cuda_stream


current_stream_handle: Callable[[int], int] = (
    _find("_C._cuda_getCurrentRawStream") or _public_stream_handle
)


def thread_pool_addresses() -> tuple[int, int]:
    """Of torch's own parallel loop, and of the OpenMP one that it runs on. 0 if there is none."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}"))
    except OSError:
        return 0, 0
    own, openmp = _find("torch_parallel_for", library), getattr(library, "GOMP_parallel", None)
    return _address(own), _address(openmp)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


# Tracers and the compiler.

is_jit_tracing: Callable[[], object] = _find("_C._get_tracing_state") or torch.jit.is_tracing


def _is_in_make_fx() -> bool:
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")  # it takes long to import
    return getattr(tracer, "get_proxy_mode", lambda: None)() is not None


has_dispatch_mode: Callable[[], object] = _find("_C._len_torch_dispatch_stack") or _is_in_make_fx
without_dispatch_modes = (
    _find("utils._python_dispatch._disable_current_modes") or contextlib.nullcontext
)
_mode_of = _find("_C._get_dispatch_mode")
_RECORDERS = [_find(f"_C._TorchDispatchModeKey.{key}") for key in ("PROXY", "FAKE")]


def is_recording() -> bool:
    """Whether make_fx or a fake-tensor mode is on. Inside a registered operator neither is."""
    if _mode_of is None or None in _RECORDERS:
        return _is_in_make_fx()  # the binding itself refuses fake tensors
    return any(map(_mode_of, _RECORDERS))


_set_strategy, _Strategy, _SKIP = (
    _find(f"_C._dynamo.eval_frame.{name}")
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
)
CAN_SKIP_FRAMES = None not in (_set_strategy, _Strategy, _SKIP)
# The private one puts off two seconds of imports until the first call.
disable_compiler: Callable[..., Any] = _find("_disable_dynamo") or torch.compiler.disable


def skip_frames(code: CodeType) -> None:
    """Tells the compiler to start at no frame of `code`, nor at any below it."""
    if CAN_SKIP_FRAMES:
        _set_strategy(code, _Strategy(_SKIP, _SKIP))


# Autograd and autocast.

_AUTOCAST_DEVICES = ("cpu", "cuda")
is_any_autocast_enabled: Callable[[], bool] = _find("_C._is_any_autocast_enabled") or (
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
)


@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


without_autocast = _find("_C._DisableAutocast") or _without_autocast
# Whether the running backward pass may be followed by another over the same graph.
graph_is_kept: Callable[[], bool] = _find("_C._autograd._get_current_graph_task_keep_graph") or (
    lambda: True
)
# Given a Function's ctx, drops its saved tensors early unless the graph is kept.
release_saved_tensors: Callable[[Any], None] = _find(
    "_C._FunctionBase.maybe_clear_saved_tensors"
) or (lambda ctx: None)

_HAS_DUAL_LEVEL = _find("_current_level", forward_ad) is not None
_in_functorch = _find("_C._are_functorch_transforms_active")
_unwrap_if_dead = _find("_C._functorch.unwrap_if_dead")


_PROBE = torch.empty(0, device="cpu")


def may_have_tangents() -> bool:
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return forward_ad.unpack_dual(_PROBE).primal is not _PROBE  # inside a level it is a view


is_in_func: Callable[[], bool] = _in_functorch or (lambda: False)
_leave_transform = _find("_functorch.pyfunctorch.temporarily_pop_interpreter_stack")


def is_transforming() -> bool:
    """Whether forward-mode autograd or a `torch.func` transform is on."""
    return may_have_tangents() or is_in_func()


@contextlib.contextmanager
def outside_func() -> Iterator[None]:
    """Suspends every `torch.func` transform."""
    with contextlib.ExitStack() as stack:
        while _leave_transform is not None and is_in_func():
            stack.enter_context(_leave_transform())
        yield


_top_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")


def _has_saved_tensor_hooks() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


has_saved_tensor_hooks: Callable[[], object] = (
    functools.partial(_top_saved_tensor_hooks, True)
    if _top_saved_tensor_hooks
    else _has_saved_tensor_hooks
)


def quick_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, without the Python wrapper that only `torch.func` needs."""
    if _in_functorch is None or _unwrap_if_dead is None:
        return function.apply
    bare: Any = super(torch.autograd.Function, function)
    bare_apply = bare.apply

    def apply(*args: Any) -> Any:
        if _in_functorch():
            return function.apply(*args)
        # A tensor that has outlived a `torch.func` call would be cut off from its graph.
        return bare_apply(
            *[
                _unwrap_if_dead(x) if type(x) is not nn.Parameter and isinstance(x, Tensor) else x
                for x in args
            ]
        )

    return apply


# Tensors.

_COUNTS_EDITS = _find("Tensor._version") is not None
_foreach_copy = _find("_foreach_copy_")


def edit_count(tensor: Tensor) -> int:
    """How often it was changed in place, or always 0 if torch does not tell."""
    return tensor._version if _COUNTS_EDITS and not tensor.is_inference() else 0


def edit_mark(tensor: Tensor) -> int | Tensor:
    """What `is_unedited` compares with: torch's count of in-place edits, or else a copy."""
    return tensor._version if _COUNTS_EDITS and not tensor.is_inference() else tensor.clone()


def is_unedited(tensor: Tensor, mark: int | Tensor) -> bool:
    if isinstance(mark, int):
        return tensor._version == mark
    # While a CUDA graph is recorded there are no values to compare.
    return (tensor.is_cuda and torch.cuda.is_current_stream_capturing()) or tensor.equal(mark)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if _foreach_copy is not None:
        _foreach_copy(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


_no_function_modes = _find("_C.DisableTorchFunction")


def has_function_mode() -> bool:
    return torch.overrides.has_torch_function((_PROBE,))


def call_without_function_modes(function: Callable[..., Any], *args: Any) -> Any:
    """The fallback hands `function` to the top mode, which calls it with itself taken off."""
    if _no_function_modes is not None:
        with _no_function_modes():
            return function(*args)
    if has_function_mode():
        return torch.overrides.handle_torch_function(_call, (), function, *args)
    return function(*args)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "is_quantized", "_version")
_METHODS = (
    "dim",
    "size",
    "numel",
    "__len__",
    "is_contiguous",
    "is_floating_point",
    "get_device",
    "is_inference",
)
# What a function mode is handed that touches no tensor's values.
PASS_THROUGH = {
    *(found.__get__ for name in _PROPERTIES if (found := getattr(Tensor, name, None))),
    *(getattr(Tensor, name) for name in _METHODS),
    _call,
}


# Nested containers.

_pytree = _find("utils._pytree")
_Rebuild = Callable[[list[Any]], Any]


def flatten(tree: Any, leaf_type: type) -> tuple[list[Any], _Rebuild]:
    """The leaves of nested containers, and a function that puts others in their places."""
    if _pytree is not None:
        leaves, structure = _pytree.tree_flatten(tree, lambda node: isinstance(node, leaf_type))
        return leaves, structure.unflatten
    leaves = []
    outline = map_leaves(lambda leaf: leaves.append(leaf), tree)

    def rebuild(others: list[Any]) -> Any:
        remaining = iter(others)
        return map_leaves(lambda _: next(remaining), outline)

    return leaves, rebuild


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to all that tuples, lists and dicts hold, at any depth."""
    if isinstance(tree, dict):
        return type(tree)({key: map_leaves(function, item) for key, item in tree.items()})
    if isinstance(tree, tuple | list):
        rebuild = getattr(tree, "_make", type(tree))
        return rebuild([map_leaves(function, item) for item in tree])
    return function(tree)


def register_container(
    kind: type, field: str, split: Callable[[Any], tuple[list[Any], Any]], join: Callable[..., Any]
) -> None:
    """Lets torch's own tools reach the one tensor in a `kind`. `split` gives it and the rest."""
    registry = getattr(torch.utils, "_pytree", None)  # without it, those tools have no use for one
    if registry is None:
        return

    def split_with_keys(value: Any) -> tuple[list[Any], Any]:
        (leaf,), rest = split(value)
        return [(registry.GetAttrKey(field), leaf)], rest

    name = f"torchsparse3d.{kind.__name__}"
    registry.register_pytree_node(
        kind, split, join, serialized_type_name=name, flatten_with_keys_fn=split_with_keys
    )


# Modules.

BatchNormBase: Any = nn.BatchNorm1d.__base__
DropoutBase: Any = nn.Dropout.__base__
REPLICATE_METHOD = "_replicate_for_data_parallel"
# Where a module's attributes hold this, it is called in the module's place, as `compile` sets up.
call_without_override: Any = _find("nn.Module._call_impl")
CALL_OVERRIDE = "_compiled_call_impl" if call_without_override else "_ignored_call"


def _global_hooks(kind: str) -> dict[int, Any]:
    hooks = _find(f"_global_{kind.removeprefix('full_')}_hooks", nn.modules.module)
    if hooks is None:
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(lambda *_: None) as handle:
            hooks = handle.hooks_dict_ref()
    return hooks


# torch's live tables of the hooks that watch every module.
GLOBAL_HOOKS = tuple(
    map(_global_hooks, ("forward", "forward_pre", "full_backward", "full_backward_pre"))
)


def _locals_of_caller(name: str) -> Mapping[str, Any]:
    """The variables of the running function of that name; none if there is none."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == name), {})


def names_being_swapped() -> tuple[str, Container[str]]:
    """Inside `functional_call`'s swap of one tensor, its name and those of all the others."""
    variables = _locals_of_caller("swap_tensors_dict")
    return variables.get("name", ""), variables.get("named_tensors", ())


def is_naming_optimizer_state() -> bool:
    """Whether `torch.distributed.checkpoint` is listing the names to look for in an optimiser's."""
    return bool(_locals_of_caller("_verify_options"))


def register_state_dict_post_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    if VERSION >= (2, 5):
        module.register_state_dict_post_hook(hook)
    else:
        module._register_state_dict_hook(hook)


# Processes.


def join_process_group(backend: str, **options: Any) -> None:
    """`init_process_group`, for a group that ends cleanly: at exit, if not destroyed before."""
    # Training imports this later, and its default arguments would then keep the group alive.
    # Gloo's threads would outlive Python, which now and then aborts the exit.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(backend, **options)
    # Before 2.8 a group holds the GIL while it waits for those threads, which need the GIL to free
    # their last tensors. The backend's own handle releases it, so that must be the last to go.
    handles = []
    if VERSION < (2, 8) and backend == "gloo":
        group = distributed.distributed_c10d._get_default_group()
        handles.append(group._get_backend(torch.device("cpu")))

    @atexit.register
    def leave() -> None:
        if distributed.is_initialized():
            distributed.destroy_process_group()
        handles.clear()


# Settings and devices.

# Unlike the public one, it does not import the compiler.
set_deterministic: Callable[..., None] = (
    _find("_C._set_deterministic_algorithms") or torch.use_deterministic_algorithms
)
_HAS_PRECISION_SETTINGS = _find("backends.cudnn.conv") is not None


def convolutions_use_tf32() -> bool:
    """Whether torch's own float32 convolution would."""
    cudnn: Any = torch.backends.cudnn
    if not _HAS_PRECISION_SETTINGS:
        return bool((cudnn if cudnn.enabled else torch.backends.cuda.matmul).allow_tf32)
    setting = cudnn.conv if cudnn.enabled else torch.backends.cuda.matmul
    return bool(setting.fp32_precision == "tf32")


IS_ROCM = torch.version.hip is not None


def is_nvidia(tensor: Tensor) -> bool:
    """Whether the CUDA kernels can read it. On AMD GPUs `is_cuda` is true as well."""
    return tensor.is_cuda and not IS_ROCM


def kernel_settings() -> tuple[object, ...]:
    """The global switches that choose among CUDA kernels whose results differ."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    matmul: Any = cuda.matmul
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        convolutions_use_tf32(),
        cudnn.enabled,
        cudnn.deterministic,
        matmul.fp32_precision if _HAS_PRECISION_SETTINGS else matmul.allow_tf32,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        torch.get_default_dtype(),
    )


def accelerator_type() -> str | None:
    """The type of the devices other than the CPU that torch can use here."""
    if VERSION >= (2, 7) and not FALLBACKS_FORCED:
        device = torch.accelerator.current_accelerator(check_available=True)
        return None if device is None else device.type
    backends = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return next((name for name, backend in backends.items() if backend.is_available()), None)


class GraphEvent(Protocol):
    def record(self) -> None: ...
    def synchronize(self) -> None: ...


class _EndOfGraph:
    def __init__(self) -> None:
        self._device = torch.cuda.current_device()

    def record(self) -> None:
        pass

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


def graph_event() -> GraphEvent:
    """A point in a CUDA graph that the host can wait for; on an old torch, the graph's end."""
    if FALLBACKS_FORCED or "external" not in inspect.signature(torch.cuda.Event.__new__).parameters:
        return _EndOfGraph()
    return torch.cuda.Event(external=True)
