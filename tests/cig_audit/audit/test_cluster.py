"""--ray, on a real Ray cluster on this machine."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from cig_audit.audit import cluster as shipping
from cig_audit.audit.cluster import kept_on_this_machine
from cig_audit.audit.prepared import PreparedRun
from cig_audit.audit.provenance import describe
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.settings.plans import run_plan
from cig_core.demo import FILES
from cig_core.factories import make
from tests.support import ramps
from tests.support.students import untrained_student_of
from tests.support.world import TOYS, radii, results


def test_a_head_has_no_reason_to_ask_a_metadata_service(monkeypatch):
    from ray._common.usage import usage_lib

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: pytest.fail("it would ask"))
    home = Path.home()
    with kept_on_this_machine():
        assert (
            usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml")).cloud_provider
            is None
        )
        assert not usage_lib.usage_stats_enabled()
        assert (Path.home() / ".cache").samefile(home / ".cache")
    assert Path.home() == home


def test_results_equal_one_process_though_a_worker_is_killed(audit, world, monkeypatch):
    monkeypatch.setenv("TOY_FOLDER", str(world.root))
    monkeypatch.setenv("TOY_DRIVER", str(os.getpid()))
    (own := world.root / "own.py").write_text(
        "def bound(samples, *given, **keys): return samples.std() / 10\ndef attack(loss, x, **keys): return x"
    )
    flags = f"--offset text --offset-steps 3 --attack pgd --attack-steps 3 --k 1 --bound {own}:bound"
    flags += f" --attack-with {own}:attack"
    spread, alone = audit("--ray", flags, retriever="dying"), audit(flags, retriever="dying", out="alone")
    assert (world.root / "killed").exists()
    copies = [file.read_text() for file in world.root.glob("worker-*")]
    assert len(copies) >= 2
    assert str(TOYS) not in copies  # each worker ran the copy that was shipped to it
    assert (world.root / "address").read_text() == "127.0.0.1"
    assert radii(spread) == pytest.approx(radii(alone), abs=1e-5)
    assert max(radii(spread, method="bound")) > 0
    assert [a["breaking_radius"] for a in spread["attacks"]] == pytest.approx(
        [a["breaking_radius"] for a in alone["attacks"]], abs=1e-4
    )


def test_a_worker_with_other_weights_is_refused(cli, world):
    ran = cli("run", world.flags("other_in_each_process", "run"), "--ray --ray-workers 1")
    assert (ran.code, "other weights" in ran.err, "Traceback" in ran.err + ran.out) == (2, True, False)


def test_a_cluster_given_by_address_gets_the_local_weights_and_the_student(cli, tmp_path):
    from ray.cluster_utils import Cluster

    shutil.copytree(FILES / "clip", tmp_path / "clip")
    flags = ["--model", tmp_path / "clip", "--gallery", FILES / "gallery", "--queries", FILES / "queries.csv"]
    student = untrained_student_of(tmp_path / "student", model=str(tmp_path / "clip"))
    flags += ["--hardened", student, *"--subset 2 --n 100 --k 100 --attack none".split()]
    with kept_on_this_machine():
        # Not 127.0.0.1, which a connecting driver would replace by the address of the network card.
        cluster = Cluster(
            initialize_head=True,
            head_node_args={"num_cpus": 1, "include_dashboard": False, "node_ip_address": "127.0.0.2"},
        )
    try:
        ran = cli("run", flags, "--out", tmp_path / "spread", "--ray", cluster.address)
    finally:
        cluster.shutdown()
    assert ran.code == 0, ran.err
    assert cli("run", flags, "--out", tmp_path / "alone").code == 0
    assert max(radii(results(tmp_path / "alone"))) > 0
    assert radii(results(tmp_path / "spread")) == pytest.approx(radii(results(tmp_path / "alone")), abs=1e-5)


def test_a_driver_without_a_gpu_records_the_clusters_device(world, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    flags = {
        "gallery": world.gallery,
        "queries": world.queries,
        "retriever": f"{TOYS}:linear",
        "out": world.root / "run",
    }
    settings = run_plan(None, flags | {"ray": "never contacted", "device": "cuda"}).runs[0]
    assert describe(PreparedRun.open(settings, read_inputs(settings.data))).device == "cuda"


def test_only_what_a_plugin_imports_or_names_is_shipped(world, tmp_path_factory, monkeypatch):
    for name, content in {
        "mine.py": "import neighbour_of_mine\nmake = dict\nWEIGHTS = 'w.pt'  # not unused.pt",
        "neighbour_of_mine.py": "",
        "w.pt": "w",
        "unused.pt": "",
        "customers.npy": "",
        "keys.json": "",
        "extra.txt": "",
    }.items():
        (world.root / name).write_text(content)
    monkeypatch.chdir(world.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    make("mine.py:make")
    flags = {
        "retriever": "mine.py:make",
        "gallery": "gallery",
        "queries": "queries.csv",
        "out": "run",
        "ray_file": ["extra.txt"],
    }
    settings, there = run_plan(None, flags | {"ray": "local"}).runs[0], tmp_path_factory.mktemp("worker")
    shipped = shipping.pack(settings.retriever, settings.machine.ray_file)
    assert {Path(path).name for path in shipped.files} == {"mine.py", "neighbour_of_mine.py", "w.pt", "extra.txt"}
    moved = shipped.unpack(settings.retriever, there)
    assert moved.retriever == f"{there}{world.root}/mine.py:make"
    assert Path("w.pt").resolve().is_relative_to(there)


def test_bad_input_in_mid_query_exits_as_in_one_process(cli, world):
    ramps.ramp_world(world)
    flags = world.flags(f"{ramps.FILE}:BadInputInMidQuery"), "--k 1"
    for ran in (cli("run", *flags), cli("run", *flags, "--ray --ray-workers 1")):
        assert (ran.code, "this text cannot be audited" in ran.err, "Traceback" in ran.err) == (2, True, False), ran.err
