"""Runs in the interpreter that has UHD and GNU Radio: the stand-ins against the real things.

Nothing here opens a device, since UHD looks for one by broadcasting.
"""

import dataclasses
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import uhd
import yaml
from gnuradio import gr
from gnuradio import uhd as gr_uhd

from otafl_hw.virtual_lab import types
from otafl_hw.virtual_lab.blocks import UsrpBlock, VirtualSink, VirtualSource
from otafl_hw.virtual_lab.streamers import RxStreamer, TxStreamer
from otafl_hw.virtual_lab.usrp import VirtualUsrp

REAL = uhd.libpyuhd.usrp


def signatures(method):
    """Each overload's (name, has a default) pairs, from the docstring that pybind11 wrote."""
    return [
        [(name, "=" in rest) for name, rest in re.findall(r"(\w+): (.*?)(?=, \w+: |$)", parameters)][1:]
        for parameters in re.findall(r"\((self: .*)\) ->", method.__doc__)
    ]


def calls(stand_in):
    return [name for name in dir(stand_in) if re.match("set_|get_|send|recv|issue_", name)]


@pytest.mark.parametrize(
    ("stand_in", "name", "real"),
    [(VirtualUsrp, name, REAL.multi_usrp) for name in calls(VirtualUsrp)]
    + [(TxStreamer, name, REAL.tx_streamer) for name in calls(TxStreamer)]
    + [(RxStreamer, name, REAL.rx_streamer) for name in calls(RxStreamer)]
    + [
        (UsrpBlock, name, real)
        for name in calls(UsrpBlock)
        for real in (gr_uhd.usrp_sink, gr_uhd.usrp_source)
    ]
    + [(VirtualSource, "issue_stream_cmd", gr_uhd.usrp_source)],
)
def test_each_virtual_call_has_a_real_signature(stand_in, name, real):
    parameters = list(inspect.signature(getattr(stand_in, name)).parameters.values())[1:]
    virtual = [
        (f"arg{place}" if each.kind == each.POSITIONAL_ONLY else each.name, each.default is not each.empty)
        for place, each in enumerate(parameters)
    ]
    assert any(
        overload[: len(virtual)] == virtual and all(default for _, default in overload[len(virtual) :])
        for overload in signatures(getattr(real, name))
    )


@pytest.mark.parametrize(
    ("stand_in", "real"), [(VirtualSink, gr_uhd.usrp_sink), (VirtualSource, gr_uhd.usrp_source)]
)
def test_the_blocks_are_made_and_woken_as_the_real_ones(stand_in, real):
    own = list(inspect.signature(stand_in.__init__).parameters)[3:]
    assert ["device_addr", *own] in [[name for name, _ in each] for each in signatures(real.__init__)]
    assert (
        hasattr(real, "set_blkd_input_timer_value")
        and hasattr(real, "start")
        and issubclass(real, gr.gr_python.sync_block)
    )


@pytest.mark.parametrize(
    "name", ["StreamMode", "TuneRequestPolicy", "RXMetadataErrorCode", "TXMetadataEventCode"]
)
def test_the_enums_have_the_real_members(name):
    assert set(getattr(types, name).__members__) == set(getattr(uhd.types, name).__members__)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("TuneRequest", lambda kinds: [915e6]),
        ("StreamCMD", lambda kinds: [kinds.StreamMode.num_done]),
        ("TXMetadata", lambda kinds: []),
        ("RXMetadata", lambda kinds: []),
    ],
)
def test_the_records_have_the_real_fields_and_defaults(name, arguments):
    virtual, real = (getattr(kinds, name)(*arguments(kinds)) for kinds in (types, uhd.types))
    for field in dataclasses.fields(virtual):
        own, theirs = getattr(virtual, field.name), getattr(real, field.name)
        if field.name == "time_spec":
            own, theirs = own.to_ticks(1e6), theirs.to_ticks(1e6)
        assert getattr(own, "name", own) == getattr(theirs, "name", theirs), field.name


def test_the_read_only_types_have_what_the_drivers_read():
    assert all(
        hasattr(uhd.types.TXAsyncMetadata, field.name) for field in dataclasses.fields(types.TXAsyncMetadata)
    )
    assert all(hasattr(kind, "to_bool") for kind in (uhd.types.SensorValue, gr_uhd.sensor_value_t))
    for kind in (uhd.libpyuhd.types.meta_range_t, gr_uhd.meta_range_t):
        assert (kind(0, 76, 1).start(), kind(0, 76, 1).stop()) == (0, 76)


@pytest.mark.parametrize("kind", [uhd.types.TimeSpec, gr_uhd.time_spec_t, types.TimeSpec])
@pytest.mark.parametrize("rate", [1e6, 7.68e6, 30.72e6 * (1 - 1e-9) / 8])
def test_ticks_survive_a_year(kind, rate):
    ticks = np.random.default_rng(0).integers(3.2e7 * rate, size=200).tolist()
    assert [kind.from_ticks(tick, rate).to_ticks(rate) for tick in ticks] == ticks


def test_the_example_flowgraph_subscribes_as_the_tap_publishes():
    flowgraph = yaml.safe_load((Path(__file__).parents[3] / "examples" / "watch_iq.grc").read_text())
    (source,) = (block["parameters"] for block in flowgraph["blocks"] if block["id"] == "zeromq_sub_source")
    known = yaml.safe_load(
        Path(sys.prefix, "share/gnuradio/grc/blocks/zeromq_sub_source.block.yml").read_text()
    )
    assert source.keys() - {"comment"} <= {parameter["id"] for parameter in known["parameters"]}
    assert (source["type"], source["pass_tags"], source["bind"]) == ("complex", "False", "False")
