"""The ZeroMQ addresses at which nodes and edge clients listen."""

import re
import socket
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator


def checked_address(address: str) -> str:
    """Return a valid ZeroMQ address, or raise a `ValueError` that says how to write one."""
    match = re.fullmatch(r"tcp://(?:[\w.*-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})|ipc://.{1,100}", address)
    if not match or not 0 < int(match[1] or 1) < 65536:
        raise ValueError("write it as tcp://HOST:PORT, or as ipc://PATH with at most 100 characters")
    return address


Address = Annotated[str, AfterValidator(checked_address)]


def is_local(address: str) -> bool:
    """Whether only this host can reach the address."""
    return bool(re.fullmatch(r"ipc://.*|tcp://(127(\.[0-9]{1,3}){3}|\[::1\]):[0-9]+", address))


def is_abandoned(path: Path) -> bool:
    """Whether the path is a Unix socket on which nothing listens, as a killed process leaves behind."""
    with socket.socket(socket.AF_UNIX) as probe:
        return path.is_socket() and probe.connect_ex(str(path)) != 0
