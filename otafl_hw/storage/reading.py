"""Reads YAML and validates it against a schema, with errors that name the file and the key."""

import difflib
import io
import json
import re
import reprlib
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from phy.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
_SHOWN_ERRORS = 20

Record = TypeVar("Record", bound=BaseModel)


_TAG = "tag:yaml.org,2002:"
_SWITCH = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
_DECIMAL = re.compile(r"[-+]?(0[0-7]*|[1-9][0-9]*)(_[0-9]+)*")
_EXPONENT = re.compile(r"[-+]?\.[0-9]+[eE][0-9]+")


class _Resolver(VersionedResolver):
    """Types plain scalars as YAML 1.2 does, with exceptions that keep stored configs unchanged.

    Dates, `0x1F` and `08` are text, and `no` is false.
    """

    processing_version = (1, 2)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not nodes.ScalarNode or not implicit[0]:
            return tag
        name = str(tag).removeprefix(_TAG)
        if name in ("timestamp", "value") or (name == "int" and not _DECIMAL.fullmatch(value)):
            return self.DEFAULT_SCALAR_TAG
        if _SWITCH.fullmatch(value):
            return Tag(suffix=f"{_TAG}bool")
        return Tag(suffix=f"{_TAG}float") if _EXPONENT.fullmatch(value) else tag


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.default_flow_style, yaml.width = _Resolver, False, MAX_BYTES
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    return yaml


def read_yaml(path: Path, as_typed: bool = False) -> dict[str, Any]:
    """Read a YAML file of `key: value` lines. as_typed: return every value as the text that was typed."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    data = deepcopy(_parsed(content, str(path), as_typed=as_typed))
    if not isinstance(data, dict):
        found = "nothing" if data is None else reprlib.repr(data)
        raise InputError(f"{path}: expected lines of `key: value`, found {found}")
    return data


def parse_yaml(content: bytes | str, source: str, in_options: bool = False, as_typed: bool = False) -> Any:
    """Parse YAML within the size limits. source: its name in errors. in_options: it is the value of a part's option."""
    try:
        _check_size(_yaml().parse(content))
        yaml = _yaml()
        yaml.composer.warn_double_anchors = False
        root = yaml.compose(content)
        return root and yaml.constructor.construct_document(_with_text(root, in_options, as_typed))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        if "\\xa0" in ascii(content):
            hint += "; the text holds a no-break space, as from a web page: retype the spaces"
        raise InputError(f"{source}{line}: {error.problem}{hint}") from error
    except ReaderError as error:
        raise InputError(
            f"{source}: not text in UTF-8 (position {error.position}: {error.reason})"
        ) from error
    except (ValueError, KeyError, TypeError, IndexError, AssertionError) as error:
        raise InputError(f"{source}: {error}") from error


_parsed = lru_cache(maxsize=32)(parse_yaml)
"""`parse_yaml` with a cache, since each case of a study reads the same few files."""


def write_yaml(data: Any) -> str:
    text = io.StringIO()
    _yaml().dump(data, text)
    return text.getvalue()


def _with_text(node: Any, in_options: bool, as_typed: bool) -> Any:
    """Tag a YAML tree's keys as text, and also words such as `no`, except in options, which have no schema."""
    if isinstance(node, nodes.SequenceNode):
        value = [_with_text(item, in_options, as_typed) for item in node.value]
    elif isinstance(node, nodes.MappingNode):
        _check_keys(node)
        value = [
            (_with_text(name, False, True), _with_text(item, in_options or "options" in name.value, as_typed))
            for name, item in node.value
        ]
    elif node.tag != f"{_TAG}merge" and (as_typed or (_SWITCH.fullmatch(node.value) and not in_options)):
        return nodes.ScalarNode(f"{_TAG}str", node.value, node.start_mark, node.end_mark)
    else:
        return node
    return type(node)(node.tag, value, node.start_mark, node.end_mark)


def _check_keys(mapping: Any) -> None:
    """Refuse a repeated key, which the YAML library would accept in a mapping that has a `<<`."""
    seen = set()
    for name, _ in mapping.value:
        if not isinstance(name, nodes.ScalarNode):
            raise MarkedYAMLError(problem="a key should be a name", problem_mark=name.start_mark)
        if name.value in seen:
            raise MarkedYAMLError(problem=f"`{name.value}` is given twice", problem_mark=name.start_mark)
        seen.add(name.value)


def _check_size(parsed: Iterable[Any]) -> None:
    """Refuse YAML that is too large or too deep once its aliases are expanded, before anything is built."""
    values = 0
    opened: list[list[Any]] = []  # [anchor, values before it, levels inside it]
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in parsed:
        levels = 0
        if isinstance(event, events.CollectionStartEvent):
            anchors[event.anchor] = (MAX_VALUES, 0)  # an alias inside its own anchor never ends
            opened.append([event.anchor, values, 0])
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before, inside = opened.pop()
            levels = inside + 1
            anchors[anchor] = (values - before, levels)
        elif isinstance(event, events.AliasEvent):
            size, levels = anchors.get(event.anchor, (0, 0))
            values += size
        values += 1
        if opened:
            opened[-1][2] = max(opened[-1][2], levels)
        if len(opened) + levels > MAX_DEPTH:
            raise ValueError(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise ValueError(f"holds more than the limit of {MAX_VALUES:,} values")


def validate(model: type[Record], data: Any, source: str | Path) -> Record:
    """Validate data as a pydantic model, and raise InputError with the source and the keys at fault.

    `1e3` and `"5"` may stand for whole numbers, but `true` is no number.
    """
    try:
        record = model.model_validate(data)
    except ValidationError as error:
        raise _invalid(model, error.errors(), source) from None
    try:
        model.model_validate_json(json.dumps(data, default=repr, skipkeys=True), strict=True)
    except ValidationError as error:
        if truths := [detail for detail in error.errors() if isinstance(detail["input"], bool)]:
            raise _invalid(model, truths, source) from None
    return record


def _invalid(model: type[BaseModel], details: Iterable[Any], source: str | Path) -> InputError:
    found: dict[str, str] = {}
    for detail in details:
        key, message = _explain(model, detail)
        found.setdefault(key, f"{key}: {message}" if key else message)
    return refusal(source, list(found.values()))


def refusal(source: str | Path, problems: Sequence[str]) -> InputError:
    """One InputError that lists all the problems of a file or config."""
    if len(problems) == 1:
        return InputError(f"{source}: {problems[0]}")
    return InputError("\n  ".join([f"{source} has {len(problems)} problems", *problems[:_SHOWN_ERRORS]]))


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A hint for a misspelt word: the nearest choice, or else all the choices."""
    names = list(choices)
    nearest = difflib.get_close_matches(word.strip().lower(), names, n=1, cutoff=0.5)
    return f"did you mean `{nearest[0]}`?" if nearest else "choose from " + ", ".join(names)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The pydantic model inside an annotation such as `dict[str, Radio]` or `Radio | None`, if there is one."""
    return _section_in(annotation)


@cache
def _section_in(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def _explain(model: type[BaseModel], detail: Any) -> tuple[str, str]:
    unknown = detail["type"] == "extra_forbidden"
    parts = list(detail["loc"])
    if not unknown:  # pydantic names a union's members in the path
        parts = [part for part in parts if not re.search(r"\[|^constrained-", str(part))]
    key = ".".join(map(str, parts))
    if not unknown:
        message = detail["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if detail["type"] == "model_type":
            message = "should be a section of `key: value` lines"
        given = (
            "" if detail["type"] in ("missing", "value_error") else f", not {reprlib.repr(detail['input'])}"
        )
        return key, message + given
    for part in parts[:-1]:
        if part in model.model_fields:
            model = section_in(model.model_fields[part].annotation) or model
    homes = [
        f"{name}.{parts[-1]}"
        for name, field in model.model_fields.items()
        if get_origin(field.annotation) is not list
        and (section := section_in(field.annotation))
        and parts[-1] in section.model_fields
    ]
    hint = f"did you mean `{homes[0]}`?" if homes else suggestion(str(parts[-1]), model.model_fields)
    return key, f"unknown key; {hint}"
