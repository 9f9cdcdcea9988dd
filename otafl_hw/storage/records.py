"""The entries that readers rely on in a run's manifest and a study's record, with their types.

They hold for every format version. An entry with a default may be absent, and entries that are not named pass.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import Self

Texts = dict[str, str]
Table = dict[str, Any]
ENDED = ("finished", "diverged")
"""The statuses of a run that has its result. A run with any other status can be continued."""


class Stored(BaseModel):
    """The base of the schemas of stored files. No value is converted to another type."""

    model_config = ConfigDict(strict=True)


class _Named(Stored):
    name: str


class _Data(_Named):
    partition: str
    train_samples: int | None


class _Training(Stored):
    rounds: int


class _Direction(Stored):
    scheme: str


class _Usrp(Stored):
    virtual: bool


class _EdgeSettings(Stored):
    audit: bool


class _Config(_Named):
    seed: int
    backend: str
    clock: Literal["shared", "gpsdo", "free"]
    data: _Data
    model: _Named
    training: _Training
    uplink: _Direction
    downlink: _Direction
    network: Table
    usrp: _Usrp
    edge: _EdgeSettings = _EdgeSettings(audit=False)


class _Task(Stored):
    data: str
    train_samples: int
    test_samples: int
    client_samples: list[int]
    parameters: int
    payload_size: int
    targets_and_shapes_sha256: str


class _Change(Stored):
    after_round: int
    change: str
    adjusted: str = ""


class _SiteMap(Stored):
    rows: list[str]
    corner_m: list[float]
    cell_m: float


class _Link(Stored):
    notes: list[str] = []
    radios: dict[str, Table] = {}
    link_budget: list[Table] = []
    client_positions_m: list[list[float]] | None = None
    ap_positions_m: list[list[float]] | None = None
    serving: list[list[int]] | None = None
    site_map: _SiteMap | None = None


class _EdgeClient(Stored):
    size: int
    own_data: bool
    data: str
    versions: Texts


class _Edge(Stored):
    run: str = Field(pattern="^[0-9a-f]{16}$")
    history: list[Annotated[str, Field(max_length=64)]] = []
    clients: list[_EdgeClient]


class Manifest(Stored):
    """The schema of a run's manifest.json."""

    format_version: int
    began_with_version: int = 1
    status: Literal["running", "finished", "diverged", "failed", "interrupted"]
    reason: str | None = None
    versions: Texts
    threads: int = Field(ge=1)
    config: _Config
    objects: Texts = {}
    unused: Texts = {}
    edited: list[str] = []
    changes: list[_Change] = []
    task: _Task
    fingerprint: Texts = {}
    unkept: list[str] = []
    link: _Link
    edge: _Edge = _Edge(run="0" * 16, clients=[])

    @model_validator(mode="after")
    def _has_its_fingerprint(self) -> Self:
        """Refuse a manifest that has lost its fingerprint, since it would resume with nothing compared."""
        if self.format_version > 1 and "fingerprint" not in self.model_fields_set:
            raise ValueError("fingerprint: it is missing")
        return self


class _PlannedRun(Stored):
    id: str
    labels: Table
    seed: int
    on: str


class StudyRecord(_Named):
    """The schema of a study's study.json."""

    format_version: int
    began_with_version: int = 1
    description: str
    cautions: list[str]
    changes: list[str] = []
    figures: list[Table]
    tables: Table = {}
    searched: list[Table] = []
    trials: int | None = None
    fingerprints: dict[str, Texts] = {}
    runs: list[_PlannedRun]
