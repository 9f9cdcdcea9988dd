"""Two make-believe CUDA devices. They compute on the CPU, and raise where CUDA would.

A tensor is on one of them if its storage bears that device's mark, so views and parameters follow by themselves.
The stand-in shows where tensors and generators are. It also refuses what torch documents as
nondeterministic on CUDA. It shows nothing of CUDA's kernels, rounding or memory.
"""

import re
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, GPUS = torch.device("cpu"), [torch.device("cuda", index) for index in range(2)]
CROSSING = {
    "copy_",
    "_has_compatible_shallow_copy_type",
    "data.__set__",
    "view_as",
    "expand_as",
    "new_tensor",
}
"""They take tensors from any devices. The result is where the first one is."""
WITHOUT_SCALARS = {"cat", "stack", "equal", "allclose", "complex", "grad.__set__"}
"""Other operations take a single number from the CPU, as a tensor with no axis."""
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "tensordot"}
RANDOM = re.compile(r"dropout|^rand|normal_?$|uniform_$|bernoulli|multinomial")
UNORDERED = re.compile(r"^(index_add|scatter_add|scatter_reduce|conv(_transpose)?[123]d)_?$")
"""Their results vary from call to call, unless deterministic algorithms are asked for."""
ALWAYS_UNORDERED = {"histc", "cumsum"}
"""On floating-point values."""


class Misplaced(BaseException):
    """No `except Exception` in the product can hide it."""


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device="cpu"):
        return _Generator(device)


class _Generator(torch._C.Generator):
    def __new__(cls, device):
        return super().__new__(cls)

    def __init__(self, device):
        self._device = _indexed(device)

    device = property(lambda self: self._device)


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.operations = GPUS[0], 0
        self.generators = {device: torch.Generator() for device in GPUS}
        """Each device's global one."""
        for generator in self.generators.values():
            generator.seed()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        if name in ("device.__get__", "is_cpu.__get__", "is_cuda.__get__"):
            device = _place(args[0])
            return device if name == "device.__get__" else name.startswith(f"is_{device.type}")
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if func is torch.device or name == "_parse_to":
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if (asked := kwargs.get("device")) is not None and str(asked) != "meta":
            device, kwargs["device"] = _indexed(asked, self.current), CPU
        else:
            device = _common(name, args, inputs)
        if device != CPU:
            _check_leaving(name, kwargs, inputs)
            _check_order(name, inputs)
            self.operations += 1
        if (generator := kwargs.get("generator")) is not None and generator.device != device:
            raise Misplaced(f"{name}: a generator on {generator.device}, for a tensor on {device}")
        own_stream = device != CPU and generator is None and RANDOM.search(name)
        with self._drawing_on(device) if own_stream else nullcontext():
            result = func(*args, **kwargs)
        if name == "as_tensor" and inputs and _place(inputs[0]) != device:
            result = result.clone()
        if device != CPU:
            held = [_storage(each) for each in inputs]
            for storage in map(_storage, _tensors(result)):
                if not any(storage is each for each in held):
                    storage.stand_in = device
        return result

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            device, dtype, layout = _place(args[0]), args[0].dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
            device = device or {"cpu": CPU, "cuda": self.current}.get(name, _place(tensor))
        device = _indexed(device, self.current)
        form = {"copy": copy or device != _place(tensor), "memory_format": layout or torch.preserve_format}
        result = tensor.to(dtype or tensor.dtype, **form)
        _storage(result).stand_in = device
        return result

    @contextmanager
    def _drawing_on(self, device):
        before = torch.get_rng_state()
        torch.set_rng_state(self.generators[device].get_state())
        try:
            yield
        finally:
            self.generators[device].set_state(torch.get_rng_state())
            torch.set_rng_state(before)


def _indexed(device, current=GPUS[0]):
    return current if str(device) == "cuda" else torch.device(device)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(tensor):
    return getattr(_storage(tensor), "stand_in", CPU)


def _common(name, args, inputs):
    """The device that an operation runs on."""
    if name == "tensor" and not isinstance(args[0], Tensor):  # of numbers, wherever they are
        return CPU
    if name in CROSSING:
        return _place(inputs[0])
    if name in (
        "__getitem__",
        "__setitem__",
    ):  # indices may come from the CPU, and so may a slice's new values
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        scattered = any(isinstance(each, list) or getattr(each, "ndim", 0) for each in indices)
        away = [each for each in _tensors(indices) if _place(each) != CPU and each.ndim]
        inputs = [args[0], *away, *(_tensors(args[2:]) if scattered else ())]
    written = name in ("__getitem__", "__setitem__") or re.search(r"[^_]_$|^__i(add|sub|mul|truediv)", name)
    places = {
        _place(each)
        for each in inputs
        if each.ndim or _place(each) != CPU or name in WITHOUT_SCALARS or (written and each is args[0])
    }
    if len(places) > 1:
        raise Misplaced(f"{name}: tensors on {' and '.join(sorted(map(str, places)))}")
    return places.pop() if places else CPU


def _check_leaving(name, kwargs, inputs):
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise Misplaced(f"{name}: a tensor on {_place(inputs[0])} cannot become an array")
    if name in PRODUCTS and not all(each.is_floating_point() or each.is_complex() for each in inputs):
        raise Misplaced(f"{name}: CUDA has no products of integer matrices")


def _check_order(name, inputs):
    asked = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    if (UNORDERED.match(name) and not asked) or (name in ALWAYS_UNORDERED and inputs[0].is_floating_point()):
        raise Misplaced(f"{name}: on CUDA, its result varies from call to call")


@contextmanager
def gpus():
    """In this thread, and in all that start meanwhile, torch finds the two devices."""
    mode, run = StandIn(), threading.Thread.run

    def in_thread(thread):
        with mode:
            run(thread)

    def generator(device):
        return mode.generators[_indexed(device, mode.current)]

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: len(GPUS),
        "current_device": lambda: mode.current.index,
        "device": lambda device: patch.object(mode, "current", _indexed(device, mode.current)),
        "manual_seed": lambda seed: generator("cuda").manual_seed(seed),
        "get_rng_state": lambda device="cuda": generator(device).get_state(),
        "set_rng_state": lambda state, device="cuda": generator(device).set_state(state),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.object(torch, "Generator", _AnyGenerator("Generator", (), {})))
        stack.enter_context(patch.object(threading.Thread, "run", in_thread))
        yield stack.enter_context(mode)


@contextmanager
def sionna_on_gpus():
    """Sionna, as it sets itself up where there is a GPU: what is given no device goes to the first."""
    from sim_backend.seeding import config

    generators = config._torch_rngs | {str(device): _Generator(device) for device in GPUS}
    with (
        patch.object(type(config), "available_devices", list(generators)),
        patch.multiple(config, _torch_rngs=generators, _device=str(GPUS[0])),
    ):
        yield
