"""The source text of users' modules, as this process loaded it. Light to import.

Python goes on running a module's old code after its file is edited, and keeps no copy of the old text. So an import
hook keeps one.
"""

import ast
import hashlib
import importlib.util
import inspect
import itertools
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from phy.errors import InputError

OURS = ("otafl_hw", "phy", "fl", "sim_backend", "testbed_configs")
"""This project's own top-level packages."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class ModuleSource:
    """The source text of one module."""

    text: bytes
    """The text that runs in this process, or would run if the module were imported now."""
    edited: bool
    """Whether the file has been changed since that text was loaded."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()[:32]


@dataclass(frozen=True)
class _Import:
    """What the import hook saw when a module was imported."""

    spec: ModuleSpec
    text: bytes
    order: int
    """The number of this import among the process's imports."""
    changed_at: int
    """The `order` of the module's last reload that brought another text, or 0."""


_imports: dict[str, _Import] = {}
_order = itertools.count(1)
_half_loaded: set[str] = set()
"""The modules whose last reload raised an error, and which so hold both old and new code."""


class _Reloader(SourceFileLoader):
    """Loads a module again, and notes whether that ran to its end."""

    def exec_module(self, module: ModuleType) -> None:
        _half_loaded.add(self.name)
        super().exec_module(module)
        _half_loaded.remove(self.name)


class _Hook:
    """An import hook that saves the text of users' modules. The later entries of `sys.meta_path` find them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                return None
            if spec := finder.find_spec(name, path, target):
                _keep_if_users(name, spec, reloaded=target is not None)
                _half_loaded.discard(name)
                if target and name in _imports and type(spec.loader) is SourceFileLoader:
                    spec.loader = _Reloader(name, spec.loader.path)
                return spec
        return None


def watch_imports() -> None:
    """Keep the text of the users' modules that are loaded now, and of each that is imported later."""
    if not any(isinstance(finder, _Hook) for finder in sys.meta_path):
        for name in list(sys.modules):
            if spec := _loaded_spec(name):
                _keep_if_users(name, spec, reloaded=False)
        sys.meta_path.insert(0, _Hook())


class Sources:
    """Finds the source of the modules behind a part. It reads each file once, so make a new one to see later edits."""

    def __init__(self) -> None:
        self._found: dict[str, ModuleSource] = {}
        self._paths: dict[str, Path | None] = {}

    def reached_from(self, name: str) -> dict[str, ModuleSource]:
        """The source of a module, and of the user's modules that its imports reach, those inside functions too.

        A module is the user's unless it is installed. Of an installed package, only its own modules are followed.
        """
        package, found, waiting = name.partition(".")[0], {}, [name]
        seen = {"", "__main__"}
        while waiting:
            if (name := waiting.pop()) in seen or (top := name.partition(".")[0]) in (*OURS, "torch"):
                continue
            seen.add(name)
            waiting.append(parent := name.rpartition(".")[0])
            if name not in self._paths:
                self._paths[name] = locate(name)
            if (path := self._paths[name]) and (top == package or not is_installed(path)):
                if name not in self._found:
                    self._found[name] = _source(name, path)
                found[name] = source = self._found[name]
                waiting += _imported(source.text, name if path.stem == "__init__" else parent)
        return dict(sorted(found.items()))


def locate(name: str) -> Path | None:
    """The file that `import name` would load, found without importing anything."""
    top, *rest = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    places = [Path(spec.origin)] if spec and spec.origin and not rest else []
    for folder in (spec.submodule_search_locations or ()) if spec and rest else ():
        places += [Path(folder, *rest, "__init__.py"), Path(folder, *rest).with_suffix(".py")]
    return next(filter(Path.is_file, places), None)


def is_installed(path: Path) -> bool:
    """Whether a file belongs to the standard library or to an installed package."""
    return path.is_relative_to(_STANDARD_LIBRARY) or bool({"site-packages", "dist-packages"} & {*path.parts})


def read(path: Path) -> bytes:
    """A source file's bytes, with Unix line endings on every system."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def _loaded_spec(name: str) -> ModuleSpec | None:
    """The spec of an imported module, or None. Looking it up does not load a lazy module."""
    spec = inspect.getattr_static(sys.modules.get(name), "__spec__", None)
    return spec if isinstance(spec, ModuleSpec) else None


def _keep_if_users(name: str, spec: ModuleSpec, reloaded: bool) -> None:
    path = Path(spec.origin or "")
    if path.suffix == ".py" and name.partition(".")[0] not in OURS and not is_installed(path):
        with suppress(OSError):  # as in a zip file
            _keep(name, spec, read(path), reloaded)


def _keep(name: str, spec: ModuleSpec, text: bytes, reloaded: bool) -> None:
    order, changed_at = next(_order), 0
    if reloaded and (before := _imports.get(name)):
        changed_at = before.changed_at if before.text == text else order
    _imports[name] = _Import(spec, text, order, changed_at)


def _source(name: str, path: Path) -> ModuleSource:
    on_disk = read(path)
    if not (spec := _loaded_spec(name)):
        return ModuleSource(on_disk, edited=False)
    if name not in _imports or _imports[name].spec is not spec:  # installed, or loaded past the hook
        _keep(name, spec, on_disk, reloaded=False)
    if name in _half_loaded:
        raise InputError(
            f"reloading {name} failed, so its old and new code would both run: reload it, or restart Python"
        )
    text = _imports[name].text
    if text != on_disk and _is_patched(sys.modules[name], text):
        text = on_disk
    _refuse_half_a_reload(name, _imported(text, spec.parent or ""))
    return ModuleSource(text, edited=text != on_disk)


def _refuse_half_a_reload(name: str, imported: Sequence[str]) -> None:
    """Refuse a module that still holds a value, by `from home import value`, from before `home` was reloaded."""
    for each in imported:
        home = each.rpartition(".")[0]
        takes_a_value = each not in sys.modules and home in sys.modules and home in _imports
        if takes_a_value and _imports[home].changed_at > _imports[name].order:
            raise InputError(
                f"{home} was edited and reloaded after {name} imported from it, so its old and new code would "
                f"both run: reload {name} as well, or restart Python"
            )


def _is_patched(module: ModuleType, text: bytes) -> bool:
    """Whether a function of the module no longer has this text's code. IPython's autoreload swaps code in place."""
    compiled: list[CodeType] = []
    with suppress(SyntaxError, ValueError):
        compiled.append(compile(text, "", "exec", dont_inherit=True))
    for code in compiled:
        compiled += [each for each in code.co_consts if isinstance(each, CodeType)]
    names = {code.co_qualname for code in compiled}
    return any(each.__qualname__ in names and each.__code__ not in compiled for each in _functions(module))


def _functions(module: ModuleType) -> Iterator[FunctionType]:
    """The functions and methods that a module defines, without their decorators."""
    members = list(vars(module).values())
    members += [each for kind in members if isinstance(kind, type) for each in vars(kind).values()]
    for member in members:
        if isinstance(member, FunctionType | staticmethod | classmethod | property):
            function = inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
            if isinstance(function, FunctionType) and function.__globals__ is vars(module):
                yield function


@lru_cache(maxsize=4096)
def _imported(text: bytes, package: str) -> tuple[str, ...]:
    """The dotted names that a source text imports. `from home import value` gives `home.value`."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # a compiled module, or one that could never be imported
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{home}.{each.name}" for each in node.names]
    return tuple(names)
