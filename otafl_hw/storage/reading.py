"""From a YAML file to a validated record, with errors that name the file and the key."""

import difflib
import re
import reprlib
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from phy.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
_SHOWN_ERRORS = 20

Record = TypeVar("Record", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """YAML as people type it: `1e6` is a number, `010` is ten, dates are text, and no key comes twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"`{key.value}` is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else node.value


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would read as a number."""


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
    data = parse_yaml(content, str(path))
    if not isinstance(data, dict):
        found = "nothing" if data is None else reprlib.repr(data)
        raise InputError(f"{path}: expected lines of `key: value`, found {found}")
    return data


def parse_yaml(content: bytes | str, source: str) -> Any:
    try:
        _check_size(yaml.parse(content, _Loader))
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if r"'\t'" in str(error.problem) else ""
        if "\\xa0" in ascii(content):
            hint += "; the text holds a no-break space, as from a web page: retype the spaces"
        raise InputError(f"{source}{line}: {error.problem}{hint}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{source}: not text in UTF-8 (position {error.position}: {error.reason})"
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source}: {error}") from error


def write_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_size(events: Iterable[yaml.Event]) -> None:
    """Count values and levels with aliases expanded, before anything is built."""
    values = 0
    opened: list[list[Any]] = []  # [anchor, values before it, levels inside it]
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in events:
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (MAX_VALUES, 0)  # an alias inside its own anchor never ends
            opened.append([event.anchor, values, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, inside = opened.pop()
            levels = inside + 1
            anchors[anchor] = (values - before, levels)
        elif isinstance(event, yaml.AliasEvent):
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
    try:
        record = model.model_validate(data)
    except ValidationError as error:
        found: dict[str, str] = {}
        for detail in error.errors():
            key, message = _explain(model, detail)
            found.setdefault(key, f"{key}: {message}" if key else message)
        raise refusal(source, list(found.values())) from None
    if problems := list(_truths_taken_for_numbers(data, record, "")):
        raise refusal(source, problems)
    return record


def refusal(source: str | Path, problems: Sequence[str]) -> InputError:
    if len(problems) == 1:
        return InputError(f"{source}: {problems[0]}")
    return InputError("\n  ".join([f"{source} has {len(problems)} problems", *problems[:_SHOWN_ERRORS]]))


def suggestion(word: str, choices: Iterable[str]) -> str:
    names = list(choices)
    nearest = difflib.get_close_matches(word.strip().lower(), names, n=1, cutoff=0.5)
    return f"did you mean `{nearest[0]}`?" if nearest else "choose from " + ", ".join(names)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The record type inside an annotation such as `dict[str, Radio]` or `Radio | None`."""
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
        if (section := section_in(field.annotation)) and parts[-1] in section.model_fields
    ]
    hint = f"did you mean `{homes[0]}`?" if homes else suggestion(str(parts[-1]), model.model_fields)
    return key, f"unknown key; {hint}"


def _truths_taken_for_numbers(given: Any, value: Any, key: str) -> Iterable[str]:
    if isinstance(given, bool) and not isinstance(value, bool):
        yield f"{key[1:]}: should be a number, not {str(given).lower()}"
    elif isinstance(given, dict) and isinstance(value, BaseModel | dict):
        values = dict(value)
        for name in given.keys() & values.keys():
            yield from _truths_taken_for_numbers(given[name], values[name], f"{key}.{name}")
    elif isinstance(given, list) and isinstance(value, list | tuple):
        for index, (item, kept) in enumerate(zip(given, value, strict=False)):
            yield from _truths_taken_for_numbers(item, kept, f"{key}.{index}")
