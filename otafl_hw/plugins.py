"""Imports users' own parts, which a config names as `module:name`."""

import inspect
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from phy.errors import InputError

OBJECT = "python:object"
"""The name that a config gives to a part that was handed over as a Python object."""


def is_plugin(text: str) -> bool:
    """Whether the text has the form `module:name`, and is not the mark of a Python object."""
    return text != OBJECT and bool(re.fullmatch(r"[\w.]+:[^\W\d][\w.]*", text))


def find(key: str, name: str) -> Any:
    """The object that `module:name` stands for. As with `python -m`, the working folder is searched too."""
    if name == OBJECT:
        raise InputError(
            f"{key}: this config is of a run that was given a Python object; pass that object again in Python, "
            "or name it as `module:name`"
        )
    if ":" not in name:
        raise InputError(f"{key}: {name!r} is not built in, and not written as `module:name`")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"{key}: cannot load {name!r}: {error}") from error
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{type(error).__name__} in {frame.filename}, line {frame.lineno}"
        raise InputError(f"{key}: cannot load {name!r}: {where}: {error}") from error


def build(key: str, factory: Callable[..., Any], options: Mapping[str, Any], *arguments: Any) -> Any:
    """Call `factory(*arguments, **options)`. An option that it does not take is an InputError under `key`."""
    try:
        inspect.signature(factory).bind(*arguments, **options)
    except TypeError as error:
        raise InputError(f"{key}: {getattr(factory, '__name__', factory)}: {error}") from error
    return factory(*arguments, **options)
