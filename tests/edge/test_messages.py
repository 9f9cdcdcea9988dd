"""Whatever bytes come, they are a message or a named fault, and a bad report harms only its client."""

import json
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl.errors import Diverged
from otafl_hw.build.parts import link_settings
from otafl_hw.config.load import load_config
from otafl_hw.edge import messages as m
from otafl_hw.edge import recipes as r
from otafl_hw.edge.control.hosts import _read
from otafl_hw.edge.control.pool import RemotePool
from otafl_hw.hardware import wire
from otafl_hw.round import messages as orders
from phy.link.round import AirRound
from phy.seams.air import Hosted
from phy.seams.phy import Size

names, indices, ids = st.text(min_size=1, max_size=9), st.integers(0, 10**9), st.integers(0, 2**63 - 1)
levels, several = st.floats(0, 1e12), st.lists(indices, min_size=1, max_size=4).map(tuple)
cuttings = st.builds(
    m.Cutting,
    key=st.lists(names | indices, max_size=4).map(tuple),
    length=st.integers(1, 2**31),
    unit=st.floats(1e-30, 1e30),
    senders=several,
)
commands = st.one_of(
    st.builds(m.Begin, round=indices, kept=indices, retain=st.none() | names),
    st.builds(m.Expect, cutting=cuttings, base=st.none() | names),
    st.builds(m.Prepare, label=names, cutting=cuttings),
    st.builds(m.Reveal, label=names),
    st.builds(orders.Collect, name=names),
    st.builds(orders.Train, learning_rate=levels, copies=st.dictionaries(names, names, max_size=3)),
    st.builds(
        orders.Offer, update=names, base=st.none() | names, slot=indices, serial=indices, senders=several
    ),
    st.builds(orders.Answer, reply=names, stages=several),
    st.sampled_from([orders.Give(), orders.Rewind(), m.Poll()]),
)
dones = st.builds(
    m.Done,
    vectors=st.dictionaries(
        names,
        st.builds(orders.VectorReport, length=st.integers(1, 99), peak=levels, energy=levels),
        max_size=3,
    ),
    logs=st.dictionaries(names, levels, max_size=3),
    loss=st.none() | levels,
    norm=levels,
)
headers = st.builds(m.CommandRequest, id=ids, session=names, command=commands) | st.builds(
    m.CommandReply, id=ids, done=dones
)
tensors = st.dictionaries(
    st.text("abc/", min_size=1, max_size=5),
    st.lists(st.floats(-1e9, 1e9), max_size=5).map(torch.tensor) | st.integers(-9, 9).map(torch.tensor),
    max_size=3,
)
pieces = st.none() | st.builds(r.NamedPiece, payload=ids, index=indices, energy=levels)
jobs = st.one_of(
    st.builds(r.Send, streams=st.integers(1, 64), place=indices, pilot=levels, piece=pieces),
    st.builds(r.Read, pilot=levels, piece=pieces),
    st.builds(r.Beacon),
    st.builds(r.Watch, margin=indices),
    st.builds(r.Search, margin=indices),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)


@given(headers, tensors)
def test_a_message_arrives_as_it_was_sent(header, sent):
    frames = m.encode(header, sent)
    arrived, got = m.decode(type(header), frames)
    assert arrived == header and m.id_of(frames) == header.id
    assert got.keys() == sent.keys() and all(torch.equal(got[name], sent[name]) for name in sent)


@given(headers, tensors, st.data())
def test_damage_gives_a_message_or_a_named_fault(header, sent, data):
    frames = m.encode(header, sent)
    place = data.draw(st.integers(0, 2))
    start = data.draw(st.integers(0, len(frames[place])))
    end = data.draw(st.integers(start, len(frames[place])))
    frames[place] = frames[place][:start] + data.draw(st.binary(max_size=9)) + frames[place][end:]
    try:
        _, got = m.decode(type(header), frames)
    except m.EdgeError as error:
        assert error.fault.kind in ("malformed", "refused") and error.fault.message
    else:
        assert all(each.isfinite().all() for each in got.values())


@given(
    st.integers(-(2**61), 2**61),
    st.tuples(levels, levels, levels),
    jobs,
    st.integers(0, 9),
    st.integers(0, 9),
)
def test_a_recipe_and_its_values_arrive_as_they_were_sent(tick, track, job, values, samples):
    recipe = r.Recipe(tick=tick, track=track, job=job)
    sent = Hosted(
        recipe.model_dump_json(exclude_none=True).encode(), np.arange(values) * 1j, np.ones(samples)
    )
    _, (other, got) = wire.decode_hosted(
        wire.Reply, wire.encode_hosted(wire.Reply(id=1), [Hosted(b"a"), sent])
    )
    assert other.text == b"a" and not other.values.size
    assert r.Recipe.model_validate_json(got.text) == recipe
    assert np.array_equal(got.values, sent.values) and np.array_equal(got.samples, sent.samples)


@given(st.lists(st.binary(max_size=16), max_size=7))
def test_any_frames_after_a_header_are_a_report_or_a_fault(frames):
    with suppress(wire.RadioError):
        assert (
            wire.decode_hosted(wire.Reply, [wire.encode(wire.Reply(id=1))[0], *frames])[1][0].text
            == frames[0]
        )


def test_another_version_is_named_by_both_sides():
    frames = [m.TAG, b'{"release": "9.9", "id": 1, "new": 0}', b""]
    with pytest.raises(m.EdgeError, match=f"client runs otafl-hw {m.RELEASE}, and the controller 9.9"):
        m.decode(m.CommandRequest, frames)
    assert f"client runs otafl-hw 9.9, and the controller {m.RELEASE}" in _read(frames, 1)[0].fault.message
    assert "put `otafl client` in front" in _read([b"{}", b""], 1)[0].fault.message


GOOD = {
    "release": m.RELEASE,
    "id": 0,
    "done": {"vectors": {"update": {"length": 4}}, "loss": 1.0, "norm": 1.0},
}
LEVELS = {"levels": torch.ones(2)}


def answered(odd, sent=LEVELS, audit=False, others=GOOD):
    """Three clients train, and the middle one replies with `odd`."""
    ready = m.Ready(size=1, own_data=True, data="", shared={}, versions={})
    row = {"row/update": torch.ones(4)} if audit else {}

    def ask(commands, *_):
        if commands[0] is None or commands[0].op == "begin":
            return 0, {n: (m.CommandReply(id=0, ready=ready, done=m.Done()), {}) for n in commands}
        replies = [(others, LEVELS | row), (odd, sent), (others, LEVELS | row)]
        return 0, {
            n: _read([m.TAG, json.dumps(h).encode(), m.pack(t)], 0) for n, (h, t) in enumerate(replies)
        }

    config = load_config("virtual-lab", {"edge.enabled": True, "edge.audit": audit})
    pool = RemotePool(SimpleNamespace(ask=ask), config, [None] * 3, lambda _: {}, 4)
    now = AirRound(SimpleNamespace(size=Size(3, 1, 1)), link_settings(config), 1, np.ones(3), None)
    pool.begin(now, None)
    return pool.ask(np.arange(3), orders.Give(), None, orders.Expected(LEVELS)), now


@pytest.mark.parametrize(
    ("done", "sent", "audit"),
    [
        ({"loss": float("nan")}, LEVELS, False),
        ({"norm": 1e99}, LEVELS, False),
        ({"logs": {"own": 1e308}}, LEVELS, False),
        ({"logs": {str(n): 1 for n in range(101)}}, LEVELS, False),
        ({"vectors": {"update": {"length": 5}}}, LEVELS, False),
        ({"vectors": {"update": {"length": 2**31}}}, LEVELS, False),
        ({"vectors": {}}, LEVELS, False),
        ({}, {}, False),
        ({}, {"levels": torch.ones(3)}, False),
        ({}, {"levels": torch.ones(2).double()}, False),
        ({}, {"levels": torch.tensor([1, torch.inf])}, False),
        ({}, LEVELS | {"row/update": torch.ones(4)}, False),
        ({}, LEVELS, True),
        ({}, LEVELS | {"row/update": torch.full((4,), 3e38)}, True),
    ],
)
def test_a_bad_report_leaves_its_client_out(done, sent, audit):
    answers, now = answered(GOOD | {"done": GOOD["done"] | done}, sent, audit)
    assert list(answers.reports) == [0, 2] and list(now.retries.absent) == ["ue1"]
    assert now.reached.tolist() == [True, False, True]
    assert answers.vectors["update"].length == 4


@given(st.sampled_from([*m.Done.model_fields, "other"]), anything, st.booleans())
def test_no_report_harms_the_other_clients(field, value, inside):
    answers, now = answered(GOOD | {"done": GOOD["done"] | {field: value} if inside else value})
    assert {0, 2} <= answers.reports.keys() and answers.vectors["update"].length == 4
    assert (1 in answers.reports) != ("ue1" in now.retries.absent)


def test_a_run_whose_clients_all_diverge_has_diverged():
    diverged = {"release": m.RELEASE, "id": 0, "fault": {"kind": "diverged", "message": "not finite"}}
    with pytest.raises(Diverged, match="not finite"):
        answered(diverged, others=diverged)
