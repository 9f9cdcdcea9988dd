"""Which host each radio is on, and where its processes listen."""

import ipaddress
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from otafl_hw.hardware.settings import is_local
from otafl_hw.storage.reading import refusal

LOCAL = "localhost"
FIRST_INNER_PORT = 5601
MAX_HOST_LENGTH = 200


@dataclass(frozen=True)
class Place:
    host: str
    listen: str
    """Where the controller arrives."""
    inner: str | None
    """Where the node listens, if a client stands in front of it."""


def places(addresses: Mapping[str, str], fronted: set[str], source: str) -> dict[str, Place]:
    """addresses: by radio. fronted: the radios that have a client.

    An inner port is used nowhere else in the lab, since one machine may go by several addresses.
    """
    doors = {name: _door(address) for name, address in addresses.items()}
    owners: dict[tuple[str, str], str] = {}
    found = []
    for name, door in doors.items():
        if door[0] in ("*", "0.0.0.0", "::") or len(door[0]) > MAX_HOST_LENGTH:
            found.append(f"radios.{name}.address: give the address at which the controller reaches its host")
        elif (owner := owners.setdefault(door, name)) != name:
            found.append(f"radios.{name}.address: {owner} has the same host and port")
    if found:
        raise refusal(source, found)
    taken = {listen.rpartition(":")[2] for _, listen in doors.values()}
    free = (f"tcp://127.0.0.1:{port}" for port in itertools.count(FIRST_INNER_PORT) if str(port) not in taken)
    return {name: Place(*door, next(free) if name in fronted else None) for name, door in doors.items()}


def _door(address: str) -> tuple[str, str]:
    """The host, and what to listen on there. ZeroMQ can listen only on a numeric address."""
    if address.startswith("ipc://"):
        return LOCAL, address
    host, _, port = address.removeprefix("tcp://").lower().rpartition(":")
    try:
        number = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host, f"tcp://{'127.0.0.1' if host == LOCAL else '0.0.0.0'}:{int(port)}"
    listen = f"tcp://[{number}]:{int(port)}" if number.version == 6 else f"tcp://{number}:{int(port)}"
    return LOCAL if is_local(listen) else str(number), listen
