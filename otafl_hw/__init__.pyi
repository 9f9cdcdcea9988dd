from . import algorithms, codecs, schedulers, schemes, theory
from .algorithms import Algorithm
from .bare_channel import open_channel
from .channels import ChannelModel, Paths, save_channel
from .codecs import Codec
from .config.load import load_config
from .config.schema import Config
from .conformance import check_conformance
from .errors import InputError, LinkError
from .experiment import run
from .links import open_link
from .measure import measure_link
from .recordings.replay import replay
from .reports.compare import load_results, report
from .reports.single import Run, load_run
from .round.link import Link
from .round.loop import Round, play
from .schedulers import Scheduler
from .schemes import Chunk, Downlink, Outcome, Scheme, Transfer, Transmission
from .studies.sweeping import sweep
from .theory import (
    MrcUplink,
    beamforming_loss_bound,
    design_beams,
    mrc_distance_bound,
    mrc_distance_floor,
    mrc_error_bound,
    mrc_loss_bound,
    mrc_uplink,
)

__all__ = [
    "Algorithm",
    "ChannelModel",
    "Chunk",
    "Codec",
    "Config",
    "Downlink",
    "InputError",
    "Link",
    "LinkError",
    "MrcUplink",
    "Outcome",
    "Paths",
    "Round",
    "Run",
    "Scheduler",
    "Scheme",
    "Transfer",
    "Transmission",
    "algorithms",
    "beamforming_loss_bound",
    "check_conformance",
    "codecs",
    "design_beams",
    "load_config",
    "load_results",
    "load_run",
    "measure_link",
    "mrc_distance_bound",
    "mrc_distance_floor",
    "mrc_error_bound",
    "mrc_loss_bound",
    "mrc_uplink",
    "open_channel",
    "open_link",
    "play",
    "replay",
    "report",
    "run",
    "save_channel",
    "schedulers",
    "schemes",
    "sweep",
    "theory",
]
