"""The schema of an experiment file. Each section is defined by the package that uses it."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fl.settings import Data, Model, Training
from otafl_hw.hardware.settings import Edge, Radio, Usrp
from phy.settings import (
    BeamSettings,
    Clock,
    DownlinkSettings,
    Faults,
    Hosts,
    Ofdm,
    Section,
    UplinkSettings,
)
from sim_backend.settings import Channel, Impairments, Network


class Replay(Section):
    """The `replay` section: which recording to receive again, and with which combiner."""

    dir: Path | None = Field(None, description="A run's folder, or its `recordings`.")
    combiner: str | None = Field(
        None,
        description="A scheme that only combines, such as `mmse`, or `module:name`. Default: the recorded one.",
    )
    options: dict[str, object] = Field({}, description="Keyword arguments of the combiner.")


class Config(Section):
    """A validated experiment, from `load_config`. It is frozen, and its attributes are the keys of docs/config.md."""

    name: str = Field("experiment", max_length=200, description="Shown in reports. Default: the file's name.")
    seed: int = Field(0, ge=0, lt=2**63, description="Keys every random draw.")
    backend: Literal["sionna", "sionna-waveform", "usrp", "replay"] = Field(
        "sionna", description="What carries the signals."
    )
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$", description="`cpu`, `cuda` or `cuda:N`.")
    clock: Clock = Field("shared", description="`shared` 10 MHz and PPS, a `gpsdo` each, or `free`-running.")
    record: bool = Field(False, description="Keep every burst and capture as SigMF, in the run's folder.")
    tensorboard: bool = Field(
        False, description="Write each round's metrics for TensorBoard, in the run's folder."
    )
    data: Data = Data()
    model: Model = Model()
    training: Training = Training()
    network: Network = Network()
    channel: Channel = Channel()
    ofdm: Ofdm = Ofdm()
    uplink: UplinkSettings = UplinkSettings()
    downlink: DownlinkSettings = DownlinkSettings()
    beams: BeamSettings = BeamSettings()
    faults: Faults = Faults()
    hosts: Hosts = Hosts()
    impairments: Impairments = Impairments()
    usrp: Usrp = Usrp()
    radios: dict[str, Radio] = Field({}, description="By name: ue0, ue1, ... and ap0, ap1, ...")
    edge: Edge = Edge()
    replay: Replay = Replay()

    _chosen: frozenset[str] | None = None
    """The keys that the user gave, if `load_config` made this config."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and dict(self) == dict(other)

    @property
    def sample_level(self) -> bool:
        """Whether the backend carries time-domain samples, and not only resource elements."""
        return self.backend != "sionna"

    @property
    def simulated(self) -> bool:
        """Whether the channel is simulated, as it is for everything but real radios."""
        return self.backend != "usrp" or self.usrp.virtual

    @property
    def has_own_code(self) -> bool:
        """Whether a user's code runs in each round, and so may log and charge under names of its own."""
        training, uplink = self.training, self.uplink
        names = [training.loop, training.scheduler, training.algorithm, uplink.scheme, self.downlink.scheme]
        return any(":" in (name or "") for name in [*names, *(codec.name for codec in uplink.codecs)])

    @property
    def at_edge(self) -> bool:
        """Whether a run's clients train on their own hosts."""
        return self.backend == "usrp" and self.edge.enabled

    @property
    def aps_send(self) -> bool:
        """Whether the APs' radios transmit: the model, beacons, or the pilots of a reciprocal design."""
        return self.clock != "shared" or self.downlink.scheme != "ideal" or self.beams.design == "reciprocal"

    @property
    def framed(self) -> bool:
        """Whether pilots and estimates come from a frame, as on radios, and not from known statistics."""
        return self.sample_level or self.channel.model != "rayleigh" or bool(self.channel.round_interval_s)
