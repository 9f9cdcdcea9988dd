"""The config sections that describe a lab, and `LabSettings`, which gathers them. Light to import."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, Field

from otafl_hw.hardware.addresses import checked_address
from otafl_hw.hardware.node_file import DeviceSettings
from otafl_hw.hardware.wire import Channel, DriverName, RoleChannels
from phy.seams.air import Role, roles_of
from phy.settings import Clock, Decibels, Faults, Hosts, Ofdm, Section
from sim_backend.settings import Network

LOCAL = "local://"
"""The start of an address that names an entry of `usrp.nodes`."""
MAX_TIME_DOUBT_S = 0.1
"""The largest error in a free-running clock that is set over the network. Beyond it, the first beacon is missed."""

ModelName = Literal["b210", "x310", "n310"]
VIRTUAL_CHANNELS: dict[ModelName, int] = {"b210": 2, "x310": 2, "n310": 4}
SetUpFault = Literal[
    "no-pps", "no-reference", "no-gps", "second-off", "clipping", "dead-antenna", "wrong-carrier", "long-echo"
]


def _radio_address(address: str) -> str:
    return address if address.startswith(LOCAL) else checked_address(address)


class LocalNode(DeviceSettings):
    """One entry of `usrp.nodes`: a device on the controller's host, whose node starts and stops with the run."""

    environment: Path | None = Field(
        None, description="The Python environment with UHD that the node runs in. Default: the controller's."
    )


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
    nodes: dict[Annotated[str, Field(pattern=r"^\w[\w-]{0,31}$")], LocalNode] = Field(
        {}, description="The devices on this host, by the names that addresses give as `local://NAME`."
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
    """One entry of the section `radios`: a role's device and channels, and their gains and calibration."""

    address: Annotated[str, AfterValidator(_radio_address)] | None = Field(
        None,
        description="Its node: `tcp://HOST:PORT`, or `local://NAME`. Roles with one address share a device.",
    )
    channels: list[Channel] | None = Field(
        None,
        description="Its channels of the device, one for each antenna. Default, if alone on it: 0, 1, ...",
    )
    key: Path | None = Field(None, description="The node's public key file. Needed beyond loopback.")
    driver: DriverName | None = Field(None, description="Default: `usrp.driver`.")
    virtual_model: ModelName | None = Field(None, description="Default: `usrp.virtual_model`.")
    tx_gain_db: Decibels | None = Field(
        None, description="Needed on a real radio, except on an AP that only listens."
    )
    rx_gain_db: Decibels | None = Field(
        None, description="Needed on a real radio, except on a client that only sends."
    )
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
    def aps_send(self) -> bool: ...
    @property
    def faults(self) -> Faults: ...
    @property
    def hosts(self) -> Hosts: ...


@dataclass(frozen=True)
class Device:
    """One USRP with its node, and the roles that it holds."""

    name: str
    """The name of its first role: an AP's if it holds one, and else a client's."""
    roles: Mapping[str, RoleChannels]
    duplex: bool
    """Whether it holds both a client and an AP, and so sends and captures at once."""
    address: str | None
    key: Path | None
    driver: DriverName
    virtual_model: ModelName

    @property
    def local_node(self) -> str | None:
        """Its name in `usrp.nodes`, if the controller starts its node."""
        return self.address.removeprefix(LOCAL) if self.address and self.address.startswith(LOCAL) else None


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
    def of(cls, sections: Sections) -> "LabSettings":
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

    @cached_property
    def devices(self) -> dict[str, Device]:
        """The devices by their names, with the APs' first. A role without an address has one to itself."""
        sharing = defaultdict(list)
        for name, radio in self.radios.items():
            sharing[radio.address or name].append(name)
        return {names[0]: self._device(names) for names in sharing.values()}

    @cached_property
    def device_of(self) -> dict[str, Device]:
        """Each role's device, by the role's name."""
        return {name: device for device in self.devices.values() for name in device.roles}

    @property
    def device_clock(self) -> Clock:
        """The reference that the devices lock to. Roles that are all on one device share its own oscillator."""
        return "free" if self.clock == "shared" and len(self.devices) == 1 else self.clock

    def channels(self, name: str) -> list[int]:
        """A role's channels of its device."""
        return self.radios[name].channels or list(range(self.roles[name].antennas))

    def is_one_way(self, name: str) -> bool:
        """Whether a client and an AP share a channel of this role. The client then only sends, and the AP listens."""
        role, address = self.roles[name], self.radios[name].address
        return address is not None and any(
            radio.address == address
            and self.roles[other].sends != role.sends
            and set(self.channels(other)) & set(self.channels(name))
            for other, radio in self.radios.items()
        )

    def _device(self, names: list[str]) -> Device:
        """The device that these roles share. Its address, key, driver and model may be given under any of them."""

        def given(key: str) -> Any:
            return next(filter(None, (getattr(self.radios[name], key) for name in names)), None)

        roles = {}
        for name in names:
            radio, one_way, is_client = self.radios[name], self.is_one_way(name), self.roles[name].is_client
            roles[name] = RoleChannels(
                channels=tuple(self.channels(name)),
                tx_gain_db=None if one_way and not is_client else radio.tx_gain_db,
                rx_gain_db=None if one_way and is_client else radio.rx_gain_db,
            )
        return Device(
            names[0],
            roles,
            len({self.roles[name].sends for name in names}) > 1,
            given("address"),
            given("key"),
            given("driver") or self.usrp.driver,
            given("virtual_model") or self.usrp.virtual_model,
        )
