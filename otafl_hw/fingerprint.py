"""Content digests of files, of users' modules and of Python objects. None depends on where a file lies."""

import dis
import hashlib
import inspect
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from otafl_hw.sources import OURS, Sources, is_installed, locate
from phy.errors import InputError
from sim_backend.channels.scenery import scene_digest

MAX_FOLDER_BYTES = 2**30
"""A folder larger than this is digested by its files' names and sizes alone."""
_BOOKKEEPING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_ORDINARY = (type(None), bool, int, float, complex, str, bytes)


def of_bytes(pieces: Iterable[Any]) -> str:
    """The SHA-256 of a sequence of byte buffers, as 32 hex digits."""
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()[:32]


def raw(values: Tensor) -> np.ndarray:
    """A tensor's bytes, whatever its type, strides and device."""
    dense = values.detach().cpu().to_dense().resolve_conj().resolve_neg()
    return dense.contiguous().as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def of_path(path: Path) -> str:
    """The digest of a file, or of a folder without its hidden files, Python's caches and otafl's results.

    A ray tracer's scene counts with the meshes that it names.
    """
    if path.suffix.lower() == ".xml":
        with suppress(ValueError):  # no scene, or one that cannot be traced
            return scene_digest(path)
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    sizes: dict[Path, int] = {}
    for root, folders, names in os.walk(path):
        if ".lock" in names:  # a run, a study or a comparison
            folders[:] = names[:] = []
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        found = (Path(root, name) for name in names if not name.startswith("."))
        sizes |= {each: each.stat().st_size for each in found if each.is_file()}
    whole = sum(sizes.values()) <= MAX_FOLDER_BYTES
    return digest([(str(p.relative_to(path)), of_path(p) if whole else sizes[p]) for p in sorted(sizes)])


def modules(name: str, sources: Sources | None = None) -> dict[str, str]:
    """A digest for a module, and for each of the user's modules that it reaches, of the text that was loaded."""
    return {each: source.digest for each, source in (sources or Sources()).reached_from(name).items()}


def _is_users(module: str | None) -> bool:
    """Whether a module is the user's, and not ours or an installed one. Code with no file counts as the user's."""
    top = (module or "").partition(".")[0]
    if top in OURS or top in sys.builtin_module_names:
        return False
    facts = getattr(sys.modules.get(top), "__dict__", {})
    place = facts.get("__file__") or next(iter(facts.get("__path__", ())), None)
    return top == "__main__" or not place or not is_installed(Path(place))


def digest(value: Any) -> str:
    """The digest of any Python value, equal for equal content in any process. Classes and functions count by code."""
    return _Digester()(value)


def fields(part: Any) -> dict[str, Any]:
    """An object's attributes by name, slots included, except `state`."""
    held: Any = object.__getstate__(part)
    own, slots = held if isinstance(held, tuple) else (held, None)
    return {name: value for name, value in ((own or {}) | (slots or {})).items() if name != "state"}


def attributes(part: Any) -> dict[str, str]:
    """The digest of each attribute of an object, except `state`."""
    return {name: _Digester(part)(value) for name, value in fields(part).items()}


def code_and_weights(model: nn.Module) -> tuple[str, str]:
    """Two digests of a model: one of its layers' code, settings and shapes, and one of its tensors' values."""
    digester = _Digester()
    digester.tensors = []
    return digester(model), digest(digester.tensors)


class _Digester:
    """Digests a value by walking through all that it holds. Shared and cyclic references are visited once."""

    def __init__(self, owner: Any = None) -> None:
        self.tensors: list[Tensor] | None = None
        """If this is a list, tensors are collected in it, and count in the digest only by their shapes."""
        self._known: dict[int, tuple[Any, str]] = {id(owner): (owner, "owner")}
        """The digest of each visited value, by its id. The value is held too, so that its id is not used again."""
        self._sources = Sources()

    def __call__(self, value: Any) -> str:
        try:
            return of_bytes([self._of(value).encode()])
        except RecursionError:
            kind = type(value).__name__
            raise InputError(
                f"a part holds a {kind} that is nested beyond Python's recursion limit"
            ) from None

    def _of(self, value: Any) -> str:
        if type(value) in _ORDINARY and not isinstance(value, str):
            return repr(value)
        if isinstance(value, str | os.PathLike):
            return ascii(str(os.fspath(value)).removeprefix(f"{Path.cwd()}{os.sep}"))
        if id(value) not in self._known:
            self._known[id(value)] = value, "cycle"
            words = [self._of(each) for each in self._contents(value)]
            self._known[id(value)] = value, of_bytes([" ".join(words).encode()])
        return self._known[id(value)][1]

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                return ["lazy"]
            facts = [str(value.dtype), list(value.shape), value.requires_grad]
            if self.tensors is None:
                return [*facts, of_bytes([raw(value)])]
            self.tensors.append(value)
            return facts
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return [str(value.dtype), list(value.shape), of_bytes([flat])]
        if type(value) in (list, tuple):
            return [type(value).__name__, *value]
        if type(value) is dict:
            return ["dict", *(each for pair in value.items() for each in pair)]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self._of, value))]
        if isinstance(value, nn.Module):
            hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
            return [type(value), hooks, {k: v for k, v in vars(value).items() if k not in _BOOKKEEPING}]
        if isinstance(value, ModuleType):
            return [modules(value.__name__, self._sources) if _is_users(value.__name__) else value.__name__]
        if isinstance(value, type):
            return _class(value) if _is_users(value.__module__) else [value.__qualname__]
        if isinstance(value, FunctionType):
            return _function(inspect.unwrap(value), self._sources)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, cached_property):
            return [value.func]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        return _instance(value)


def _instance(value: Any) -> list[Any]:
    """The contents of an object, as pickle would see them. A lock, an open file or the like counts by its class."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a class may refuse in any way that it likes
        return [type(value)]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *(list(each) if isinstance(each, Iterator) else each for each in reduced[1:])]


def _class(kind: type) -> list[Any]:
    members = {
        name: member
        for name, member in sorted(vars(kind).items())
        if name != "state" and not inspect.isgetsetdescriptor(member)
        if not name.startswith("__") or isinstance(member, FunctionType)
    }
    return [kind.__name__, kind.__bases__, members]


def _function(function: Any, sources: Sources) -> list[Any]:
    """The contents of a function: its code and defaults, and the globals, closure and imports that it uses."""
    if not isinstance(function, FunctionType) or not _is_users(function.__module__):
        return [getattr(function, "__qualname__", None)]
    steps: list[dis.Instruction] = []
    codes = [function.__code__]
    while codes:
        steps += dis.get_instructions(code := codes.pop())
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    words = {step.argval for step in steps if isinstance(step.argval, str)}
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    around = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            around[name] = cell.cell_contents
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    return [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        {name: _as_read(value, words) for name, value in around.items() if not name.startswith("__")},
        [modules(name, sources) for name in imported if (path := locate(name)) and not is_installed(path)],
    ]


def _as_read(value: Any, words: set[str]) -> Any:
    """The part of a global that a function reads: of a dict or object, only the entries that it names.

    Lists and sets are left out, since scripts use them as logs.
    """
    if isinstance(value, list | set | deque):
        return None
    if hasattr(value, "__dict__") and not callable(value):
        value = value if isinstance(value, ModuleType | Tensor | Mapping) else vars(value)
    if isinstance(value, Mapping):
        return {word: _as_read(value[word], words - {word}) for word in sorted(words) if word in value}
    return value
