"""The client file, which the host's operator writes. No controller can change these settings."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from otafl_hw.hardware.addresses import Address, is_local
from otafl_hw.hardware.node_file import Access, beside
from otafl_hw.storage.reading import read_yaml, validate
from phy.settings import Section


class OwnData(Section):
    """The client file's `data`: where this host's training data differs from the experiment's."""

    name: str | None = Field(
        None,
        description="This host's own training set: `module:name` of a function that returns it, or a built-in "
        "set's name. If unset, the client takes its share of the experiment's.",
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments, over those of the experiment's set.")
    dir: Path | None = Field(None, description="Where a built-in set's files are on this host.")


class ClientFile(Access):
    """The settings of `otafl client`: its addresses, its data, and what an experiment may ask of it."""

    node: Address = Field("tcp://127.0.0.1:5601", description="Where this host's node listens, on loopback.")
    node_key: Path | None = Field(
        None, description="Its node's public key file, if that node admits only this client's `key`."
    )
    data: OwnData = Field(OwnData(), description="What it trains on.")
    data_of: dict[Annotated[str, Field(pattern=r"^ue\d{1,4}$")], OwnData] = Field(
        {},
        description="Where its device has several clients: what each trains on, by its name, in place of `data`.",
    )
    parts: list[str] = Field([], description="The `module:name` parts that an experiment may have it import.")
    paths: list[str] = Field([], description="The paths that an experiment may give as a part's options.")
    audit: bool = Field(False, description="Let an experiment with `edge.audit` fetch the updates by cable.")
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$", description="`cpu`, `cuda` or `cuda:N`.")
    folder: Path | None = Field(None, description="For each run's state and recordings. Default: FILE.runs.")

    @field_validator("node")
    @classmethod
    def _node_is_on_this_host(cls, address: str) -> str:
        if not is_local(address):
            raise ValueError("the update's samples go to the node, so it must be on this host: use 127.0.0.1")
        return address

    @model_validator(mode="after")
    def _not_its_own_node(self) -> Self:
        if self.listen.replace("0.0.0.0", "127.0.0.1").replace("*", "127.0.0.1") == self.node:
            raise ValueError(f"`listen` and `node` are both {self.node}: each needs a port of its own")
        return self

    @model_validator(mode="after")
    def _has_a_key_for_its_node(self) -> Self:
        if self.node_key and not self.key:
            raise ValueError("`node_key` needs `key`, by which the node knows this client")
        return self


def read_client_file(path: Path) -> ClientFile:
    """Read and check a client file. Relative paths in it count from the file's folder."""
    file = validate(ClientFile, read_yaml(path), str(path)).keys_beside(path)

    def anchored(data: OwnData) -> OwnData:
        return data.model_copy(update={"dir": data.dir and beside(path, data.dir)})

    data = {
        "data": anchored(file.data),
        "data_of": {name: anchored(own) for name, own in file.data_of.items()},
    }
    folder = beside(path, file.folder) if file.folder else path.with_suffix(".runs")
    node_key = file.node_key and beside(path, file.node_key)
    return file.model_copy(update=data | {"folder": folder, "node_key": node_key})
