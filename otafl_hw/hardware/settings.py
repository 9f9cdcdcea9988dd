"""The config sections that describe a lab, and the record that its controller takes. Light to import."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self

from pydantic import AfterValidator, Field

from phy.seams.air import Role, roles_of
from phy.settings import Clock, Decibels, DownlinkSettings, Faults, Hosts, Ofdm, Section
from sim_backend.settings import Network

MAX_RADIOS = 256
MAX_VIRTUAL_RADIOS = 64
MAX_ANTENNAS = 16

DriverName = Literal["uhd", "gnuradio"]
ModelName = Literal["b210", "x310"]
SetUpFault = Literal[
    "no-pps", "no-reference", "no-gps", "second-off", "clipping", "dead-antenna", "wrong-carrier"
]


def _address(address: str) -> str:
    match = re.fullmatch(r"tcp://(?:[\w.*-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})|ipc://.{1,100}", address)
    if not match or not 0 < int(match[1] or 1) < 65536:
        raise ValueError("write it as tcp://HOST:PORT, or as ipc://PATH with at most 100 characters")
    return address


Address = Annotated[str, AfterValidator(_address)]


def is_local(address: str) -> bool:
    """Whether only this host can reach the address."""
    return bool(re.fullmatch(r"ipc://.*|tcp://(127(\.[0-9]{1,3}){3}|\[::1\]):[0-9]+", address))


class Usrp(Section):
    """The section `usrp`: the settings that all of a lab's radios share."""

    driver: DriverName = Field("uhd", description="For every radio that names none.")
    key: Path | None = Field(None, description="The controller's secret key file, from `otafl keys`.")
    lead_time_s: float = Field(
        0.05, ge=0.003, le=1, description="From planning a burst to its start. `otafl check` measures it."
    )
    timeout_s: float = Field(5, ge=0.1, le=600, description="A node that is silent this long is missing.")
    setup_timeout_s: float = Field(
        90, ge=1, le=3600, description="Longest wait for a node to open its radio, which may load an FPGA."
    )
    rejoin_s: float = Field(
        20, ge=0, le=86400, description="How long after losing an AP, or a client under `retry`, to wait."
    )
    virtual: bool = Field(False, description="Run on virtual USRPs, whose nodes start and stop with the run.")
    virtual_model: ModelName = Field("b210", description="The USRP that the virtual ones imitate.")
    virtual_faults: dict[str, list[SetUpFault]] = Field(
        {}, description="Set-up faults to plant in virtual radios, such as `{ap1: [no-pps]}`."
    )
    virtual_environment: Path | None = Field(
        None, description="A Python environment with UHD and GNU Radio, for the virtual nodes to run in."
    )
    virtual_air: Path | None = Field(
        None, description="Start no nodes: serve the simulated air at this socket to nodes started by hand."
    )


class Radio(Section):
    """One entry of the section `radios`: a node's address, and its radio's gains and calibration."""

    address: Address | None = Field(None, description="Where its node listens: `tcp://HOST:PORT`.")
    key: Path | None = Field(None, description="The node's public key file. Needed beyond loopback.")
    driver: DriverName | None = Field(None, description="Default: `usrp.driver`.")
    tx_gain_db: Decibels | None = Field(
        None, description="Needed on a real radio, except on an AP that only listens."
    )
    rx_gain_db: Decibels | None = Field(None, description="Needed on a real radio.")
    full_scale_dbm: Decibels | None = Field(
        None, description="Measured output for a sample of magnitude 1 at `tx_gain_db`. Default: nominal."
    )
    rx_full_scale_dbm: Decibels | None = Field(
        None, description="Measured input for a sample of magnitude 1 at `rx_gain_db`. Default: nominal."
    )


class Edge(Section):
    """The section `edge`: whether the clients train on their own hosts."""

    enabled: bool = Field(False, description="Each client trains on its own host, under `otafl client`.")
    audit: bool = Field(
        False,
        description="The updates also come by cable, for the exact errors. Each client's file must allow it.",
    )
    deadline_s: float = Field(
        300, ge=0.01, le=10**6, description="A client that takes longer to train, or to encode, is missing."
    )


class Sections(Protocol):
    """The sections of an experiment that bear on its radios."""

    @property
    def usrp(self) -> Usrp: ...
    @property
    def radios(self) -> Mapping[str, Radio]: ...
    @property
    def network(self) -> Network: ...
    @property
    def ofdm(self) -> Ofdm: ...
    @property
    def clock(self) -> Clock: ...
    @property
    def downlink(self) -> DownlinkSettings: ...
    @property
    def faults(self) -> Faults: ...
    @property
    def hosts(self) -> Hosts: ...


@dataclass(frozen=True)
class LabSettings:
    """All the settings that a lab's controller needs, gathered from an experiment's sections."""

    usrp: Usrp
    roles: Mapping[str, Role]
    radios: Mapping[str, Radio]
    """The settings of each radio in `roles`, by its name."""
    clock: Clock
    carrier_hz: float
    sample_rate_hz: float
    awaits_clients: bool
    """Whether a lost client is waited for, as a lost AP always is."""
    hosts: Hosts

    @classmethod
    def of(cls, sections: Sections) -> Self:
        network, ofdm = sections.network, sections.ofdm
        roles = roles_of(network.transmitters, network.aps, network.antennas)
        return cls(
            sections.usrp,
            roles,
            {name: sections.radios.get(name, Radio()) for name in roles},
            sections.clock,
            ofdm.carrier_hz,
            ofdm.sample_rate_hz,
            sections.faults.on_missing == "retry",
            sections.hosts,
        )


def problems(sections: Sections) -> list[str]:
    """One message for each reason why `usrp` and `radios` cannot serve the network. Spare radios are ignored."""
    usrp, network = sections.usrp, sections.network
    most = MAX_VIRTUAL_RADIOS if usrp.virtual else MAX_RADIOS
    if network.transmitters + network.aps > most:
        return [
            f"network: {network.transmitters + network.aps} radios are more than this lab's limit of {most}"
        ]
    needed, possible = LabSettings.of(sections).roles, roles_of(MAX_RADIOS, MAX_RADIOS, 1)
    found = [
        f"radios.{name}: radios are named ue0, ue1, ... and ap0, ap1, ..."
        for name in sections.radios
        if name not in possible
    ]
    if network.antennas > (most := 2 if usrp.virtual else MAX_ANTENNAS):
        found.append(f"network.antennas: a {'virtual ' * usrp.virtual}radio has at most {most}")
    found += [
        f"usrp.virtual_faults.{name}: the network has no such radio"
        for name in usrp.virtual_faults
        if name not in needed
    ]
    by_hand = not usrp.virtual or usrp.virtual_air is not None
    missing = [name for name in needed if name not in sections.radios]
    if missing and by_hand:
        hint = "" if usrp.virtual else ", or set usrp.virtual: true"
        found.append(f"radios: the network needs {', '.join(missing)}: list each with its address{hint}")
    listed = {name: sections.radios[name] for name in needed if name in sections.radios}
    if by_hand:
        found += _reach_problems(usrp, listed)
    if not usrp.virtual:
        aps_send = sections.clock == "free" or sections.downlink.scheme != "ideal"
        for name, radio in listed.items():
            if radio.tx_gain_db is None and (aps_send or needed[name].is_client):
                found.append(f"radios.{name}.tx_gain_db: this radio transmits, so give it a gain; start low")
            if radio.rx_gain_db is None:
                found.append(f"radios.{name}.rx_gain_db: give it a gain; `otafl check` proposes a better one")
    return found


def _reach_problems(usrp: Usrp, radios: dict[str, Radio]) -> list[str]:
    found = []
    owners: dict[str, str] = {}
    for name, radio in radios.items():
        if radio.address is None:
            found.append(f"radios.{name}.address: say where its node listens, as tcp://HOST:PORT")
        elif (owner := owners.setdefault(radio.address, name)) != name:
            found.append(f"radios.{name}.address: {owner} has it too, and a node serves one radio")
        elif radio.key is None and not is_local(radio.address):
            found.append(f"radios.{name}.key: any address but 127.0.0.1 needs the node's public key")
    if usrp.key is None and any(radio.key for radio in radios.values()):
        found.append("usrp.key: radios with keys need the controller's secret key; see `otafl keys`")
    return found
