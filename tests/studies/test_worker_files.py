import sys
from types import SimpleNamespace

import pytest

import otafl_hw as ota
from otafl_hw.studies.worker_files import WorkerFiles
from sim_backend.channels.scenery import scene_digest


def config_with_mesh(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("ply")
    scene = folder / "site.xml"
    scene.write_text(f'<scene><shape type="ply"><string name="filename" value="{name}"/></shape></scene>')
    return ota.load_config("street-canyon", {"channel.file": scene})


def test_a_worker_gets_a_scene_with_its_meshes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = config_with_mesh(tmp_path / "here", "meshes/wall.ply")
    WorkerFiles("study", [config], False).setup(SimpleNamespace(local_directory=tmp_path / "far"))
    (copy,) = (tmp_path / "far").rglob("site.xml")
    assert scene_digest(copy) == scene_digest(config.channel.file)


def test_a_mesh_outside_the_scenes_folder_is_not_sent(tmp_path):
    (tmp_path / "here").mkdir()
    with pytest.raises(ota.InputError, match=r"not \.\./wall\.ply"):
        WorkerFiles("study", [config_with_mesh(tmp_path / "here", "../wall.ply")], False)
