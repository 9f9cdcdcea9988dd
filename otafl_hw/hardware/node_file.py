"""The node file, which the radio's operator writes. No controller can change these settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from typing_extensions import Self

from otafl_hw.hardware.addresses import Address, is_local
from otafl_hw.storage.reading import read_yaml, validate
from phy.errors import InputError
from phy.settings import Decibels, Section


def _pair(band: object) -> object:
    if not isinstance(band, list | tuple):
        raise ValueError("each band is a pair, so one band is written [[lowest, highest]]")
    return band


def _ascending(band: tuple[float, float]) -> tuple[float, float]:
    if not 0 < band[0] < band[1]:
        raise ValueError("write a band as [lowest, highest], in Hz")
    return band


def _local(address: str) -> str:
    if not is_local(address):
        raise ValueError("a tap is not encrypted, so it stays on 127.0.0.1; reach it with `ssh -L`")
    return address


Band = Annotated[tuple[float, float], BeforeValidator(_pair), AfterValidator(_ascending)]
Tap = Annotated[Address, AfterValidator(_local)]


class NodeLimits(Section):
    """The node file's `limits`: where, how strongly and for how long the radio may transmit."""

    bands_hz: list[Band] = Field([], description="Where it may transmit. With none, it only listens.")
    max_tx_gain_db: Decibels = Field(0, description="The highest transmit gain.")
    max_burst_s: float = Field(0.1, gt=0, le=10, description="The longest burst.")
    max_duty_cycle: float = Field(0.5, gt=0, le=1, description="Most time on air, in any `duty_window_s`.")
    duty_window_s: float = Field(10, gt=0, le=3600, description="The span that the duty cycle is taken over.")
    max_ahead_s: float = Field(2, gt=0, le=60, description="A burst or capture must end within this time.")
    lease_s: float = Field(5, ge=1, le=600, description="The node disarms after this long without a message.")

    @model_validator(mode="after")
    def _no_burst_outlives_the_lease(self) -> Self:
        if self.max_ahead_s > self.lease_s:
            raise ValueError("max_ahead_s must not exceed lease_s, or a burst could outlive the lease")
        return self


class Flowgraph(Section):
    """The node file's `gnuradio`: the operator's own blocks and taps in the driver's flowgraph."""

    tx_block: str | None = Field(
        None, description="`module:name` that makes a block, one sample out for each in, before the sink."
    )
    rx_block: str | None = Field(None, description="The same, after the source.")
    tx_tap: Tap | None = Field(None, description="Publish the first antenna's bursts here, over gr-zeromq.")
    rx_tap: Tap | None = Field(None, description="Publish the first antenna's captures here.")


class Virtual(Section):
    """The node file's `virtual`: a virtual USRP to serve in place of a device."""

    air: Path = Field(description="The experiment's `usrp.virtual_air`.")
    name: str = Field(description="A role of the device that it plays: ue0, ap0, ...")
    bindings: bool = Field(False, description="Give the UHD driver the installed UHD's own types.")


def beside(file: Path, path: Path) -> Path:
    """Resolve a path that is written in `file`: `~` is expanded, and a relative one counts from the file's folder."""
    try:
        return file.parent / path.expanduser()
    except RuntimeError as error:
        raise InputError(f"{file}: {path} begins with `~NAME`, and this host has no such user") from error


class Access(Section):
    """The address that a node or a client listens on, and the keys that may connect to it."""

    listen: Address = Field("tcp://127.0.0.1:5600", description="Beyond loopback, it needs `key`.")
    key: Path | None = Field(None, description="This host's secret key file.")
    allow: list[Path] = Field([], description="Public key files of the controllers that may connect.")

    @model_validator(mode="after")
    def _closed_to_strangers(self) -> Self:
        if not is_local(self.listen) and self.key is None:
            raise ValueError(f"to listen on {self.listen}, set `key` and `allow`; `otafl keys` makes keys")
        if bool(self.key) != bool(self.allow):
            raise ValueError("`key` and `allow` go together: this host's secret key, and who may connect")
        return self

    def keys_beside(self, path: Path) -> Self:
        """A copy whose key files' paths count from the folder of the file `path`."""
        allow = [beside(path, key) for key in self.allow]
        return self.model_copy(update={"key": self.key and beside(path, self.key), "allow": allow})


class DeviceSettings(Section):
    """An operator's settings for one device: which it is, how it is wired, and what it may transmit."""

    device: str = Field("", description="UHD's device arguments: `serial=...` or `addr=...`, and more.")
    driver: str | None = Field(
        None, description="`module:name` of a driver of your own. Default: the one that the experiment names."
    )
    tx_antenna: str = Field("TX/RX", description="The port that sends.")
    rx_antenna: str | None = Field(
        None, description="The port that listens. Default: RX2 with both a client and an AP, and else TX/RX."
    )
    limits: NodeLimits = Field(NodeLimits(), description="What the transmitter may do.")
    log: Path | None = Field(None, description="The emission log. Default: NAME.emissions.jsonl.")
    gnuradio: Flowgraph = Field(Flowgraph(), description="Additions to the GNU Radio driver's flowgraph.")


class NodeFile(Access, DeviceSettings):
    """The settings of `otafl node`: its address, its device, and the limits on what that transmits."""

    virtual: Virtual | None = Field(None, description="Serve a virtual USRP in place of `device`.")

    @model_validator(mode="after")
    def _has_a_radio(self) -> Self:
        if not (self.device or self.driver or self.virtual):
            raise ValueError("`device` must name the radio, as `serial=...`; `uhd_find_devices` lists them")
        return self


def read_node_file(path: Path) -> NodeFile:
    """Read and check a node file. Relative paths in it count from the file's folder."""
    file = validate(NodeFile, read_yaml(path), str(path)).keys_beside(path)
    return file.model_copy(
        update={
            "log": beside(path, file.log) if file.log else path.with_suffix(".emissions.jsonl"),
            "virtual": file.virtual
            and file.virtual.model_copy(update={"air": beside(path, file.virtual.air)}),
        }
    )
