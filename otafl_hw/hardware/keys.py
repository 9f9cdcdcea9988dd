"""CURVE key files, in ZeroMQ's certificate format."""

import os
import re
import struct
from pathlib import Path

import zmq.auth
from zmq.utils import z85

from phy.errors import InputError

MAX_KEY_FILE_BYTES = 65536


def make_keys(names: list[str], folder: Path) -> list[tuple[Path, Path]]:
    """Make a key pair for each name, and return the (public, secret) files.

    No key is overwritten, and only its owner can read a secret one.
    """
    names = list(dict.fromkeys(names))
    for name in names:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise InputError(f"{name!r} cannot name a key: use up to 64 letters, digits, '.', '-' and '_'")
    pairs = [(folder / f"{name}.key", folder / f"{name}.key_secret") for name in names]
    mask = os.umask(0o077)
    try:
        if taken := [str(path) for pair in pairs for path in pair if path.exists()]:
            raise InputError(f"no key was made, because these exist already: {', '.join(taken)}")
        folder.mkdir(parents=True, exist_ok=True)
        for name, (public, _) in zip(names, pairs, strict=True):
            zmq.auth.create_certificates(folder, name)
            public.chmod(0o644)
    except OSError as error:
        raise InputError(f"cannot write keys to {folder}: {error.strerror}") from error
    finally:
        os.umask(mask)
    return pairs


def public_key(path: Path) -> bytes:
    """Read the public key from a public or a secret key file."""
    return _load(path)[0]


def key_pair(path: Path) -> tuple[bytes, bytes]:
    """Read (public, secret) from a secret key file, and check that they belong together."""
    public, secret = _load(path)
    if secret is None:
        raise InputError(f"{path} holds only a public key: name the .key_secret file here")
    if zmq.curve_public(secret) != public:
        raise InputError(f"{path} is damaged: its two keys do not belong together")
    return public, secret


def _load(path: Path) -> tuple[bytes, bytes | None]:
    try:
        if path.stat().st_size > MAX_KEY_FILE_BYTES:
            raise ValueError
        public, secret = zmq.auth.load_certificate(path)
        if any(len(z85.decode(key)) != 32 for key in (public, secret or public)):
            raise ValueError
    except OSError as error:
        raise InputError(f"cannot read the key file {path}: {error.strerror or error}") from error
    except (ValueError, KeyError, IndexError, struct.error) as error:
        raise InputError(f"{path} is not a key file from `otafl keys`") from error
    return public, secret
