"""Ray-traced scenes. The tests share one tracer and one cache."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import otafl_hw as ota
from otafl_hw import identity
from otafl_hw.build.backends import scene_of
from otafl_hw.reports.link_figures import network_map
from phy.errors import InputError
from sim_backend.channels import traces
from sim_backend.channels.propagation import Propagation, describe_network
from sim_backend.child import Child
from tests.channels.bench import TONES_HZ, error_db
from tests.channels.test_inputs import BEST_GAIN_DB, CASES

DEBIAN_LLVM = Path("/usr/lib/x86_64-linux-gnu/libLLVM.so.19.1")
WAVELENGTH_M = 299_792_458 / 3.5e9
QUICK = {"channel.rays": 1000}
CFR = """
import numpy as np
from sionna import rt

def cfr(clients, aps, frequencies):
    scene = rt.load_scene(rt.scene.simple_street_canyon)
    scene.frequency = 3.5e9
    scene.tx_array = rt.PlanarArray(num_rows=1, num_cols=1, pattern="iso", polarization="V")
    scene.rx_array = rt.PlanarArray(num_rows=1, num_cols=2, pattern="iso", polarization="V")
    scene.add([rt.Transmitter(f"ue{n}", each) for n, each in enumerate(clients)])
    scene.add([rt.Receiver(f"ap{n}", each) for n, each in enumerate(aps)])
    paths = rt.PathSolver()(scene, samples_per_src=100_000)
    return paths.cfr(frequencies, normalize_delays=False, out_type="numpy")
"""


def llvm_version():
    """The major version that the tracer's compiler finds, or -1. Another process asks, as Dr.Jit may abort."""
    code = "import drjit; print(drjit.detail.llvm_version()[0])"
    return int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


@pytest.fixture(autouse=True, scope="module")
def tracer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "DRJIT_LIBLLVM_PATH" not in os.environ and DEBIAN_LLVM.exists():
            patch.setenv("DRJIT_LIBLLVM_PATH", str(DEBIAN_LLVM))
        if (found := llvm_version()) < 19:
            (pytest.fail if os.environ.get("OTAFL_REQUIRE_LLVM") else pytest.skip)(
                f"the ray tracer needs LLVM 19, and finds {found if found > 0 else 'none'}: "
                "on Debian or Ubuntu, apt install libllvm19"
            )
        folder = tmp_path_factory.mktemp("traces")
        patch.setattr(traces, "cache_folder", lambda: folder)
        yield Child.of(traces.TRACER)


def world(settings=None, clients=None, aps=None):
    placed = {"network.client_positions_m": clients, "network.ap_positions_m": aps}
    placed = {key: value for key, value in placed.items() if value}
    return scene_of(ota.load_config("street-canyon", placed | (settings or {})))


def response(link, time_s=0.0):
    return link.response("uplink", np.array([time_s]), TONES_HZ)[0]


def yard(folder, ground_m=5):
    """Flat ground of 200 m a side, and a block 10 m high over all of it from x = 20 on."""
    (folder / "meshes").mkdir(parents=True, exist_ok=True)
    corners = [(-100, -100, 0), (100, -100, 0), (100, 100, 0), (-100, 100, 0)]
    corners += [(20, -100, 0), (20, 100, 0), (20, 100, 10), (20, -100, 10), (100, -100, 10), (100, 100, 10)]
    vertices = "".join(f"v {x} {y} {z + ground_m}\n" for x, y, z in corners)
    (folder / "meshes/all.obj").write_text(vertices + "f 1 2 3 4\nf 5 6 7 8\nf 8 9 10 7\n")
    (folder / "yard.xml").write_text(
        '<scene version="2.1.0"><bsdf type="itu-radio-material" id="glass"><string name="type" value="glass"/>'
        '</bsdf><shape type="obj" id="all"><string name="filename" value="meshes/all.obj"/>'
        '<boolean name="face_normals" value="true"/><ref id="glass" name="bsdf"/></shape></scene>'
    )
    return QUICK | {"channel.file": folder / "yard.xml"}


def test_the_preset_has_the_gains_of_sionna_rts_own_cfr(tmp_path):
    link = Propagation(world())
    (tmp_path / "reference.py").write_text(CFR)
    radios = link.scene.network.client_positions_m, link.scene.network.ap_positions_m
    wanted = (
        Child(tmp_path / "reference.py").call("cfr", *radios, TONES_HZ).reshape(4, 4, 52).transpose(2, 0, 1)
    )
    assert abs(20 * np.log10(abs(response(link) / wanted))).max() < 0.01
    assert error_db(response(link), wanted) < -55
    assert describe_network(link.scene)["best_gain_db"] == pytest.approx(BEST_GAIN_DB, abs=0.01)
    stored = Propagation(world({"channel.model": "file", "channel.file": CASES / "site.npz"}))
    assert error_db(response(link), response(stored)) < -55


def test_the_preset_trains_and_resumes_without_the_tracer(tmp_path, monkeypatch):
    def train(name, rounds):
        config = ota.load_config("street-canyon", {"training.rounds": rounds, "model.name": "linear"})
        return ota.run(config, tmp_path / name, resume=True, report=False)

    whole = train("whole", 2)
    monkeypatch.setattr(Child, "call", None)
    train("broken", 1)
    assert train("broken", 2).metrics == whole.metrics
    assert whole.metrics[-1]["uplink_nmse_db"] < -20 and whole.metrics[-1]["test_accuracy"] > 0.5

    axes = network_map(json.loads(json.dumps(whole.manifest["link"]))).axes[0]
    (left, right, bottom, top), built = axes.images[0].get_extent(), axes.images[0].get_array()
    for x, y, building in ((0, 0, 0), (-45, -20, 1), (-23, -20, 0), (0, 9, 0), (0, -9.5, 1), (70, 20, 0)):
        row, column = np.array([(top - y) / (top - bottom), (x - left) / (right - left)]) * built.shape
        assert built[int(row), int(column)] == building


def test_a_line_of_sight_has_friis_gain_its_delay_and_its_doppler_shift():
    scene = world(QUICK | {"channel.max_depth": 0, "channel.speed_m_s": 3}, [(-20, 2, 1.5)], [(30, 3, 10)])
    paths, towards = Propagation(scene).paths("uplink"), np.array([50, 1, 8.5])
    distance_m = np.linalg.norm(towards)
    assert abs(paths.gains.ravel()) == pytest.approx([WAVELENGTH_M / (4 * np.pi * distance_m)] * 2, rel=1e-4)
    assert paths.delays_s.item() == pytest.approx(distance_m / 299_792_458, rel=1e-5)
    assert abs(np.angle(paths.gains.sum() * np.exp(2j * np.pi * distance_m / WAVELENGTH_M))) < 0.01
    closing_m_s = scene.velocities_m_s[0] @ towards[:2] / distance_m
    assert paths.doppler_hz.item() == pytest.approx(closing_m_s / WAVELENGTH_M, rel=1e-4)


def test_the_next_rounds_trace_goes_on_from_the_doppler_shifts():
    link = Propagation(world(QUICK | {"channel.speed_m_s": 3, "channel.round_interval_s": 0.01}, [(12, 5)]))
    start, foreseen = response(link), response(link, 0.01)
    link.start_round(2)
    assert error_db(response(link), foreseen) < -35 and error_db(response(link), start) > -10


def test_random_radios_stand_on_open_ground_by_the_seed(tmp_path):
    settings = yard(tmp_path) | {"network.client_positions_m": None, "network.ap_positions_m": None}
    settings |= {"network.aps": 30, "network.side_m": 120, "channel.max_depth": 0}
    few, more, other = (
        describe_network(world(settings | {"seed": seed, "network.clients": clients}))
        for seed, clients in ((0, 1), (0, 2), (1, 1))
    )
    assert few["client_positions_m"] == more["client_positions_m"][:1] != other["client_positions_m"]
    x, y, z = np.array(few["ap_positions_m"]).T
    assert -60 < x.min() < -40 and 0 < x.max() < 20 and 40 < abs(y).max() < 60 and "notes" not in few
    assert z == pytest.approx(16.5) and few["client_positions_m"][0][2] == pytest.approx(6.5)


def test_a_client_that_walks_into_a_building_is_blocked_and_named(tmp_path):
    settings = yard(tmp_path) | {"channel.speed_m_s": 0.01, "channel.round_interval_s": 1000, "seed": 1}
    step = 1000 * world(settings).velocities_m_s[0]
    config = ota.load_config("street-canyon", settings)
    assert step[0] > 1, "this seed sends ue0 east"
    placed = {"client_positions_m": [(20 - step[0] / 2, 0), (-30, 0)], "ap_positions_m": [(0, 9)]}
    with ota.open_link(ota.load_config(config, {"network": placed})) as link:
        first, second = (link.aggregate(np.ones((2, 500))).metrics for _ in range(2))
    assert (first["missing_weight"], second["missing_weight"]) == (0, 0.5)
    assert second["senders_nmse_db"] < -20 and "without ue0" in second["notes"][-1]


def test_delays_that_outgrow_the_prefix_name_the_round(tmp_path):
    settings = yard(tmp_path) | {
        "channel.speed_m_s": 1,
        "channel.round_interval_s": 3000,
        "channel.max_depth": 0,
    }
    leaving, coming = 4000 * world(settings).velocities_m_s[:2]
    link = Propagation(world(settings, [(*leaving, 50), (*-coming, 50)], [(0, 0, 60)]))
    with pytest.raises(InputError, match=r"In round 2.*ofdm\.cyclic_prefix.*span 20"):
        link.start_round(2)


def test_radios_behind_walls_are_named(tmp_path):
    settings = yard(tmp_path) | {"channel.max_depth": 0}
    assert describe_network(world(settings, [(0, 0), (50, 0)], [(0, 9), (0, 0, -9)]))["notes"] == [
        "Inside a building or under a roof, and traced through its walls: ue1.",
        "Blocked, with no path to any other radio: ue1, ap1.",
    ]
    with pytest.raises(InputError, match="no path between any two radios"):
        Propagation(world(settings, [(50, 0)], [(0, 9)]))


def test_a_scene_with_y_up_gives_no_heights(tmp_path):
    settings = yard(tmp_path, ground_m=0) | {"channel.max_depth": 0}
    mesh = tmp_path / "meshes/all.obj"
    mesh.write_text(re.sub(r"v (\S+) (\S+) (\S+)", r"v \1 \3 \2", mesh.read_text()))
    with pytest.raises(InputError, match=r"yard\.xml: The scene seems to have y up.*Export it with Z up"):
        Propagation(world(settings, [(0, 2)], [(9, 9)]))
    assert "y up" in describe_network(world(settings, [(0, 2, 0)], [(9, 9, 0)]))["notes"][0]


def test_a_radio_with_no_ground_under_it_is_named(tmp_path):
    facts = describe_network(world(yard(tmp_path) | {"channel.max_depth": 0}, [(-150, 0, 20)], [(-150, 9)]))
    assert facts["notes"] == ["The scene has no ground under ap0, so its height counts from z = 0."]


def test_the_cache_and_the_fingerprint_follow_the_meshes_and_not_their_place(tmp_path, monkeypatch):
    def seen(name):
        settings = QUICK | {"channel.file": tmp_path / name / "yard.xml"}
        named = identity.references(ota.load_config("street-canyon", settings))
        link = Propagation(world(settings, [(0, 0, 9)], [(9, 9, 9)]))
        return identity.of_references(named), response(link).tobytes()

    yard(tmp_path / "a")
    before = seen("a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    yard(tmp_path / "a", ground_m=6)
    assert all(new != old for new, old in zip(seen("a"), before, strict=True))
    monkeypatch.setattr(Child, "call", None)
    assert seen("b") == before


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped"])
def test_a_damaged_cache_gives_the_same_channel(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(traces, "cache_folder", lambda: tmp_path)
    scene = world(QUICK, [(12, 5)])
    wanted = response(Propagation(scene))
    entries = {path: path.read_bytes() for path in tmp_path.iterdir() if not path.suffix}
    for (path, data), other in zip(entries.items(), np.roll(list(entries), 1), strict=True):
        flipped = data[:99] + bytes([data[99] ^ 1]) + data[100:]
        path.write_bytes({"cut": data[:-9], "flipped": flipped, "swapped": entries[other]}[damage])
    assert len(entries) > 1 and np.array_equal(response(Propagation(scene)), wanted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ofdm.carrier_hz": 915e6}, r"carrier_hz is 0\.915 GHz.*concrete \(1 to 100"),
        ({"channel.scene": "paris"}, "'paris' is none of .*munich"),
        ({"channel.file": CASES / "site.npz"}, "not a scene"),
        ({"channel.file": "absent.xml"}, "no such file"),
        ({"channel.rays": 10**7, "channel.max_depth": 4}, "over the limit"),
        ({"channel.model": "taps"}, r"only `channel\.model: scene` takes \[x, y, z\]"),
        ({"network.client_gain_db": [-70, -60]}, "needs positions"),
        ({"channel.scene": "box", "network.ap_positions_m": None}, "too little open ground"),
    ],
)
def test_what_cannot_be_traced_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Propagation(world(settings))


def test_a_damaged_or_missing_mesh_is_named(tmp_path):
    scene, mesh = world(yard(tmp_path)), tmp_path / "meshes/all.obj"
    mesh.write_text("v 0 0 0\nf 1 2 9\n")
    with pytest.raises(InputError, match=r"yard\.xml.*all\.obj"):
        Propagation(scene)
    mesh.unlink()
    with pytest.raises(InputError, match=r"it names meshes/all\.obj"):
        Propagation(scene)


def test_a_tracer_that_is_missing_or_aborts_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "aborts.py").write_text("import os\nos.write(2, b'LLVM ERROR')\nos._exit(134)")
    monkeypatch.setattr(traces, "TRACER", tmp_path / "aborts.py")
    with pytest.raises(InputError, match=r"LLVM ERROR.*libllvm19.*DRJIT_LIBLLVM_PATH"):
        Propagation(world())
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution(f"{name}-absent"))
    with pytest.raises(InputError, match=r"otafl-hw\[sionna-rt\]"):
        Propagation(world())


def test_the_other_models_do_not_load_the_tracer():
    code = "import sys, sim_backend.seeding, sionna; assert sionna.phy and 'mitsuba' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=CASES.parents[1])
