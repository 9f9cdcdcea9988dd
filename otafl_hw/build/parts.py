"""Builds the parts of an experiment, such as schemes and codecs, from names in a config or from objects."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

from pydantic import create_model
from torch import nn

from fl.algorithms import Algorithm
from fl.codecs.base import Codec
from fl.errors import TaskError, cause
from fl.schedulers import Scheduler
from fl.settings import ALGORITHMS, CODECS, SCHEDULERS
from otafl_hw import plugins
from otafl_hw.config.schema import Config
from otafl_hw.storage.reading import validate
from phy.errors import InputError
from phy.link.round import LinkSettings
from phy.schemes import DOWNLINKS, SCHEMES
from phy.schemes.base import Scheme
from phy.schemes.context import PilotSettings
from phy.schemes.downlink import Downlink
from phy.settings import Section

Part = TypeVar("Part")
_BUILT_IN: dict[type, Mapping[str, str]] = {
    Scheme: SCHEMES,
    Downlink: DOWNLINKS,
    Codec: CODECS,
    Scheduler: SCHEDULERS,
    Algorithm: ALGORITHMS,
}


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Re-raise the learning code's TaskError as the public InputError."""
    try:
        yield
    except TaskError as error:
        raise InputError(str(error)) from error


@dataclass(frozen=True)
class Parts:
    """The replaceable parts of a link: uplink scheme, downlink scheme, codecs and channel model."""

    scheme: Scheme
    downlink: Downlink
    codecs: Sequence[Codec]
    channel: Any
    """A user's channel model, or None."""

    @property
    def conceals(self) -> bool:
        """Whether a codec conceals the updates, for privacy."""
        return any(codec.conceals for codec in self.codecs)

    def by_role(self) -> dict[str, Any]:
        """Each part under the name by which messages call it, such as `codec 0`."""
        codecs = {f"codec {place}": codec for place, codec in enumerate(self.codecs)}
        channel = {} if self.channel is None else {"channel": self.channel}
        return {"scheme": self.scheme, "downlink": self.downlink} | codecs | channel


def link_parts(
    config: Config, scheme: Any = None, downlink: Any = None, codecs: Any = None, channel: Any = None
) -> Parts:
    """Build the link's parts that the config names. An object that is given takes the place of the named one."""
    up, down = config.uplink, config.downlink
    if channel is None and ":" in config.channel.model:
        factory = plugins.find("channel.model", config.channel.model)
        channel = plugins.build("channel.options", factory, config.channel.options)
    return Parts(
        make_part(Scheme, "uplink.scheme", up.scheme if scheme is None else scheme, up.options),
        make_part(Downlink, "downlink.scheme", down.scheme if downlink is None else downlink, down.options),
        make_codecs(config, codecs),
        channel,
    )


def make_codecs(config: Config, codecs: Any = None) -> list[Codec]:
    """Build the config's codecs, or check the given ones. A concealing codec must come first."""
    if not isinstance(codecs, list | tuple | None):
        raise InputError(f"codecs: should be a list of ota.Codec objects, not {codecs!r:.80}")
    named = (
        [(each.name, each.options) for each in config.uplink.codecs]
        if codecs is None
        else [(each, {}) for each in codecs]
    )
    made = [make_part(Codec, f"uplink.codecs.{place}.name", *each) for place, each in enumerate(named)]
    if late := [type(codec).__name__ for codec in made[1:] if codec.conceals]:
        raise InputError(
            f"uplink.codecs: {late[0]} must come first, or the codec before it could reveal the update"
        )
    return made


def link_settings(config: Config) -> LinkSettings:
    """The link's settings, gathered from the config's sections."""
    interval_s = config.channel.round_interval_s if config.simulated else None
    pilots = PilotSettings(config.network.pilots, config.network.association, config.network.threshold_db)
    return LinkSettings(
        config.seed,
        config.uplink,
        config.downlink,
        config.beams,
        config.faults,
        config.device,
        interval_s,
        pilots,
        config.network.control_bits_per_symbol,
    )


def make_part(
    kind: type[Part], key: str, given: Any, options: Mapping[str, Any], options_key: str = ""
) -> Part:
    """Build a part of the class `kind`, and validate a built-in one's options.

    given: an object, a built-in name or `module:name`. key, options_key: the config keys that errors name.
    """
    built_in, options_key = _BUILT_IN[kind], options_key or f"{key.rpartition('.')[0]}.options"
    if isinstance(given, str):
        factory = plugins.find(key, built_in.get(given, given))
        if given in built_in:
            options = dict(validate(_options_of(given, factory), options, options_key))
        given = plugins.build(options_key, factory, options) if callable(factory) else factory
    if not isinstance(given, kind):
        raise InputError(f"{key}: {given!r:.80} is not an instance of otafl_hw.{kind.__name__}")
    return given


@cache
def _options_of(name: str, factory: Callable[..., Any]) -> type[Section]:
    """The schema of a built-in part's options, from its signature."""
    parameters = inspect.signature(factory).parameters.values()
    fields: dict[str, Any] = {each.name: (each.annotation, each.default) for each in parameters}
    return create_model(name, __base__=Section, **fields)


def function(key: str, given: Any, options: Mapping[str, Any] | None = None) -> Any:
    """Resolve a setting to a callable, or None. given: an object, a `module:name` or None.

    A class is instantiated with the options, and a function has them bound.
    """
    found = plugins.find(key, given) if isinstance(given, str) else given
    if inspect.isclass(found):
        with users_code(key):
            found = plugins.build(key, found, options or {})
    elif options and callable(found):
        found = partial(found, **options)
    if found is not None and not callable(found):
        raise InputError(f"{key}: expected a function, not {found!r:.80}")
    return found


@contextmanager
def users_code(key: str) -> Iterator[None]:
    """Turn any exception from a user's code into an InputError that names the config key."""
    try:
        yield
    except (InputError, TaskError):
        raise
    except Exception as error:
        raise InputError(f"{key}: {cause(error)}") from error


def made(key: str, name: str, options: dict[str, Any]) -> Any:
    """Import the function or class `module:name`, and return the result of calling it with the options."""
    factory = plugins.find(key, name)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{key}: {name} must be a function or a class, not a {type(factory).__name__}")
    with users_code(key):
        return plugins.build(key, factory, options)
