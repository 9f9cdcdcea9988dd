"""Lists and hashes the files that make up a Sionna RT scene. Light to import."""

import hashlib
import os
from pathlib import Path
from xml.etree import ElementTree

MAX_XML_BYTES = 2**26


def parts_of(scene: Path) -> dict[str, Path]:
    """The meshes and the included files that a scene names, by their paths from its folder."""
    parts: dict[str, Path] = {}
    waiting = [scene]
    while waiting:
        root = _root(waiting.pop())
        meshes = [each.get("value") for each in root.iterfind(".//shape/string[@name='filename']")]
        included = [each.get("filename") for each in root.iter("include")]
        for names in (meshes, included):
            for name in (os.path.normpath(each or "") for each in names):
                if not (path := scene.parent / name).is_file():
                    raise ValueError(f"it names {name}, and there is no file {path}")
                if names is included and name not in parts:
                    waiting.append(path)
                parts[name] = path
    return parts


def scene_digest(scene: Path) -> str:
    """A hash of the contents of a scene and its parts. It does not depend on where they are stored."""
    hashed = hashlib.sha256()
    for path in (scene, *parts_of(scene).values()):
        with path.open("rb") as file:
            hashed.update(hashlib.file_digest(file, "sha256").digest())
    return hashed.hexdigest()[:32]


def _root(path: Path) -> ElementTree.Element:
    if not path.is_file():
        raise ValueError("no such file")
    if path.stat().st_size > MAX_XML_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_XML_BYTES >> 20} MiB")
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"{path.name} is not a scene in Mitsuba's XML: {error}") from error
    if root.tag != "scene":
        raise ValueError(f"{path.name} is not a scene in Mitsuba's XML: it holds a <{root.tag[:40]}>")
    return root
