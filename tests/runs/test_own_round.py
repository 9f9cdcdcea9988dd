"""A user's loop, costs and clock, and parts that work together."""

import numpy as np
import pytest
import torch

import otafl_hw as ota
from otafl_hw.runs import notices
from tests.runs import loops
from tests.runs.parts import same_model, tiny

LOOPS = "tests.runs.loops:"


def run(folder, settings=None, **given):
    return ota.run(ota.load_config(tiny(), settings or {}), folder, report=False, **given)


def trained(round):
    return round.train(round.broadcast(round.model))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"channel.model": "taps", "uplink.scheme": "aligned", "downlink.scheme": "multicast"},
        {"training.algorithm": "scaffold", "training.scheduler": "random", "training.participants": 2},
        {"uplink.codecs": [{"name": "low-rank"}], "training.server_optimizer": "adam"},
    ],
)
def test_the_built_in_round_as_a_users_loop_gives_the_same_run(tmp_path, settings):
    given, own = run(tmp_path / "a", settings), run(tmp_path / "b", settings, loop=loops.builtin)
    assert own.metrics == given.metrics and same_model(own, given)


def test_adding_the_estimate_by_hand_is_federated_averaging(tmp_path):
    given, own = run(tmp_path / "a"), run(tmp_path / "b", {"training.loop": LOOPS + "by_hand"})
    assert own.metrics == given.metrics and same_model(own, given)


def test_a_loop_with_nested_state_resumes_exactly(tmp_path):
    settings = {"training.loop": LOOPS + "two_models", "training.loop_options": {"every": 2}}

    def interrupt(record):
        if record["round"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "a", settings, on_round=interrupt)
    resumed, whole = run(tmp_path / "a", settings, resume=True), run(tmp_path / "b", settings)
    assert resumed.metrics == whole.metrics and same_model(resumed, whole)
    assert [len(record["sums_nmse_db"]) for record in whole.metrics] == [2] * 4


def test_a_charge_is_summed_over_the_round_and_serves_as_a_budget(tmp_path):
    def loop(round):
        for bits in (100, 300):
            round.charge(bits=bits)
            round.log(logged_bits=bits)
        ota.play(round)

    result = run(tmp_path, {"training.until": {"bits": 1200}, "training.rounds": 10}, loop=loop)
    assert result.column("bits") == [400] * 3 and result.column("logged_bits") == [200] * 3
    assert result.summary()["bits"] == 1200


def test_a_budget_on_a_name_that_is_never_charged_is_reported(tmp_path):
    result = run(tmp_path, {"training.until": {"bist": 5}}, loop=loops.by_hand)
    assert any(
        "until.bist: nothing charged" in each for each in notices.of_run(result.manifest, result.metrics)
    )


def test_a_round_lasts_as_long_as_its_slowest_sender_and_the_link(tmp_path):
    everyone = run(tmp_path / "a", algorithm=loops.Counting()).metrics[-1]
    first = run(tmp_path / "b", algorithm=loops.Counting(), loop=loops.first_is_heard).metrics[-1]
    assert everyone["elapsed_s"] == pytest.approx(4 + everyone["airtime_s"])
    assert first["elapsed_s"] == pytest.approx(1 + first["airtime_s"])
    assert everyone["joules"] == first["joules"] == 8


def test_persistent_is_kept_for_a_client_that_was_not_heard(tmp_path):
    settings = {"training.algorithm": LOOPS + "Counting", "training.loop": LOOPS + "first_is_heard"}
    run(tmp_path, settings | {"training.rounds": 2})
    result = run(tmp_path, settings, resume=True)
    assert result.column("trained_ever") == [1, 2, 3, 4] and result.column("heard") == [1] * 4


class Thrifty(ota.Scheduler):
    """Rests after each round in which a client spent energy."""

    def invite(self, round):
        spent = round.previous["client_energy_mj"] if round.previous else [0] * 4
        round.log(spent=spent)
        return [] if any(spent) else range(4)


def test_a_scheduler_sees_each_clients_energy_and_may_invite_nobody(tmp_path):
    result = run(tmp_path, scheduler=Thrifty())
    busy, idle = result.metrics[:2]
    assert sum(busy["client_energy_mj"]) == pytest.approx(busy["uplink_energy_mj"])
    assert idle["spent"] == busy["client_energy_mj"] and idle["participants"] == []
    assert idle["uplink_symbols"] == 0 and idle["test_loss"] == busy["test_loss"]
    assert result.metrics[2]["participants"] == [0, 1, 2, 3]


class Dimmer:
    """A channel whose amplitude can be steered."""

    level = 1.0

    def mean_gain(self, scene, direction):
        return scene.layout.gain

    def steer(self, level):
        self.level = level

    def draw(self, scene, direction, index, rng):
        phases = rng.random((*scene.layout.gain.shape, scene.network.antennas, 1))
        gains = self.level * np.sqrt(scene.layout.gain[..., None, None]) * np.exp(2j * np.pi * phases)
        return ota.Paths(gains, np.zeros(1))


class Holding(ota.Scheduler):
    def __init__(self, channel):
        self.channel = channel

    def invite(self, round):
        round.steer(level=1.0)
        before = round.gains
        round.steer(level=0.5)
        round.log(held=self.channel.level, ratio=round.gains / before, seen=self.state.get("seen", 0))
        return range(4)

    def watch(self, record):
        self.state["seen"] = record["round"]


def test_parts_that_are_passed_together_are_copied_together(tmp_path):
    channel = Dimmer()
    scheduler = Holding(channel)
    result = run(
        tmp_path, {"uplink.csi": "perfect"}, channel=channel, scheduler=scheduler, on_round=scheduler.watch
    )
    assert result.column("held") == [0.5] * 4 and result.column("seen") == [0, 1, 2, 3]
    assert result.metrics[0]["ratio"] == pytest.approx([0.25] * 4)
    assert channel.level == 1 and not scheduler.state


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        (lambda round: round.broadcast(round.model[1:]), "but the model has"),
        (lambda round: round.broadcast(round.model, clients=[4]), "some of the indices"),
        (lambda round: round.train(round.model), "what `round.broadcast` returned"),
        (lambda round: round.aggregate(torch.ones(4, 9)), "what `round.train` returned"),
        (
            lambda round: round.aggregate(round.train(round.broadcast(round.model, [0])), [1, 1, 0, 0]),
            "client 1 has a weight",
        ),
        (lambda round: round.model + 1, "assign the model"),
        (lambda round: round.broadcast(round.model, model_id="a"), "whole number"),
        (lambda round: round.aggregate((trained(round), trained(round))[0]), "trained again"),
        (lambda round: round.steer(level=1), "a method `steer`"),
        (lambda round: round.charge(bits=-1), "0 or more"),
        (lambda round: round.charge(airtime_s=1), "another name"),
        (lambda round: setattr(round, "model", round.model * np.nan), "round.model"),
    ],
)
def test_a_loops_mistake_is_named(tmp_path, loop, cause):
    with pytest.raises(ota.InputError, match=cause):
        run(tmp_path, loop=loop)


def test_a_handle_of_an_earlier_round_is_refused(tmp_path):
    kept = []

    def loop(round):
        kept.append(round.train(round.broadcast(round.model)))
        round.apply(round.aggregate(kept[0]))

    with pytest.raises(ota.InputError, match="earlier round"):
        run(tmp_path, loop=loop)


def clusters(named, swapped=False):
    def loop(round):
        models = round.state.setdefault("models", round.model.repeat(2, 1))
        for half in (1, 0) if swapped and round.number % 2 else (0, 1):
            copies = round.broadcast(models[half], [half, 2 + half], model_id=half if named else None)
            round.model = models[half]
            round.apply(round.aggregate(round.train(copies)))
            models[half] = round.model
        round.model = models[0]

    return loop


@pytest.mark.parametrize(
    "memory",
    [
        {"uplink.codecs": [{"name": "top-k", "options": {"keep": 0.1}}]},
        {"training.server_optimizer": "sgd", "training.server_optimizer_options": {"lr": 1, "momentum": 0.9}},
    ],
)
def test_each_model_has_a_memory_of_its_own_or_is_refused(tmp_path, memory):
    def first_alone(round):
        round.apply(round.aggregate(round.train(round.broadcast(round.model, [0, 2]))))

    settings, model = memory | {"uplink.scheme": "ideal"}, torch.nn.Linear(4, 3)
    alone = run(tmp_path / "a", settings, model=model, loop=first_alone)
    both = run(tmp_path / "b", settings, model=model, loop=clusters(True, swapped=True))
    assert both.column("test_loss") == pytest.approx(alone.column("test_loss"), rel=1e-6)
    with pytest.raises(ota.InputError, match="model_id=0"):
        run(tmp_path / "c", settings, model=model, loop=clusters(False))


class Watching(ota.Scheduler):
    def invite(self, round):
        return range(1 + self.state.get("seen", 0))

    def watch(self, record):
        self.state["seen"] = record["round"]


class Jogging:
    def __init__(self):
        self.state = {"rounds": 0}

    def __call__(self, round):
        self.state["rounds"] += 1
        ota.play(round)
        round.model += 0.01 * self.state["rounds"] * torch.randn_like(round.model)


WEAK = {"backend": "sionna-waveform", "channel.model": "taps", "channel.coherence_tones": None}


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({}, lambda: {"scheduler": (each := Watching()), "on_round": each.watch}),
        ({}, lambda: {"loop": Jogging()}),
        (WEAK | {"training.scheduler": "random", "training.participants": 2}, dict),
    ],
    ids=["on_round changes a state", "a loop's own state and torch's generator", "weak preambles"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, settings, parts):
    run(tmp_path / "a", settings | {"training.rounds": 2}, **parts())
    resumed = run(tmp_path / "a", settings, resume=True, **parts())
    assert resumed.metrics == run(tmp_path / "b", settings, **parts()).metrics


def test_groups_move_the_statistics_by_their_weights(tmp_path):
    def unequal(round):
        means = round.aggregate(round.train(round.broadcast(round.model)), groups=[[0], [1, 2, 3]]).estimate
        share = round.sizes[0] / round.sizes.sum()
        round.model += share * means[0] + (1 - share) * means[1]

    ideal = {"uplink.scheme": "ideal"}
    torch.testing.assert_close(
        run(tmp_path / "a", ideal, loop=unequal).state_dict(), run(tmp_path / "b", ideal).state_dict()
    )


def test_a_clients_charge_is_not_dropped_in_silence_under_private(tmp_path):
    with pytest.raises(ota.InputError, match="charge them at the server"):
        run(tmp_path, {"uplink.codecs": ["private"]}, model=torch.nn.Linear(4, 3), algorithm=loops.Counting())


def test_send_runs_once_for_each_training_and_draws_afresh(tmp_path):
    class Noisy(ota.Algorithm):
        def send(self, update, client):
            return {"update": 0.5 * update + client.rng.normal()}

    def loop(round):
        first = trained(round)
        once, twice = round.aggregate(first).estimate, round.aggregate(first).estimate
        other = round.aggregate(trained(round)).estimate
        round.log(same=torch.equal(once, twice), apart=(other - once).mean().abs())

    record = run(
        tmp_path, {"uplink.scheme": "ideal", "training.rounds": 1}, loop=loop, algorithm=Noisy()
    ).metrics[0]
    assert record["same"] and record["apart"] > 0.05


def test_clients_may_send_their_models_to_their_neighbours(tmp_path):
    def loop(round):
        starts = torch.arange(4.0)[:, None].expand(4, len(round.model))
        copies = [round.broadcast(starts[client], [client]) for client in range(4)]
        sent = round.train(*copies, models=True)
        means = round.aggregate(sent, np.ones(4), groups=[[3, 0, 1], [0, 1, 2]]).estimate.mean(1)
        round.log(first=means[0], second=means[1])

    settings = {"uplink.scheme": "ideal", "training.rounds": 1, "training.learning_rate": 1e-6}
    record = run(tmp_path, settings, model=torch.nn.Linear(4, 3), loop=loop).metrics[0]
    assert (record["first"], record["second"]) == pytest.approx((4 / 3, 1), abs=1e-4)
