"""Works out, from a lab's addresses, which host each device is on and where its processes listen."""

import ipaddress
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from otafl_hw.hardware.addresses import is_local
from otafl_hw.storage.reading import refusal

LOCALHOST = "localhost"
FIRST_INNER_PORT = 5601
MAX_HOST_LENGTH = 200


@dataclass(frozen=True)
class Place:
    """One device's host, and the addresses that its processes listen on."""

    host: str
    listen: str
    """The address to which the controller connects."""
    inner: str | None
    """Where the node listens, if a client stands in front of it."""


def places(addresses: Mapping[str, str], with_client: set[str], source: str) -> dict[str, Place]:
    """Work out each device's host and ports from `addresses`, and refuse addresses that clash.

    with_client: the devices that have an edge client. source: the experiment's name, for errors.
    A node behind a client gets a port that is used nowhere else in the lab, since one machine may have several
    addresses.
    """
    endpoints = {name: _endpoint(address) for name, address in addresses.items()}
    owners: dict[tuple[str, str], str] = {}
    found = []
    for name, endpoint in endpoints.items():
        if endpoint[0] in ("*", "0.0.0.0", "::") or len(endpoint[0]) > MAX_HOST_LENGTH:
            found.append(f"radios.{name}.address: give the address at which the controller reaches its host")
        elif (owner := owners.setdefault(endpoint, name)) != name:
            found.append(f"radios.{name}.address: {owner} has the same host and port")
    if found:
        raise refusal(source, found)
    taken = {listen.rpartition(":")[2] for _, listen in endpoints.values()}
    free = (f"tcp://127.0.0.1:{port}" for port in itertools.count(FIRST_INNER_PORT) if str(port) not in taken)
    return {
        name: Place(*endpoint, next(free) if name in with_client else None)
        for name, endpoint in endpoints.items()
    }


def _endpoint(address: str) -> tuple[str, str]:
    """An address's host, and the address to bind there. ZeroMQ cannot bind a host's name, only its number."""
    if address.startswith("ipc://"):
        return LOCALHOST, address
    host, _, port = address.removeprefix("tcp://").lower().rpartition(":")
    try:
        number = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host, f"tcp://{'127.0.0.1' if host == LOCALHOST else '0.0.0.0'}:{int(port)}"
    listen = f"tcp://[{number}]:{int(port)}" if number.version == 6 else f"tcp://{number}:{int(port)}"
    return LOCALHOST if is_local(listen) else str(number), listen
