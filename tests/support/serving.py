"""Runs to serve, and a real server on a port of the loopback."""

import io
import threading
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import numpy as np
import torch
from PIL import Image

from cig_audit import ServedRetriever
from cig_audit.audit.runner import audit
from cig_audit.serve.http import create_app
from cig_audit.serve.http.listening import reserve, server_for
from cig_audit.settings import plans
from cig_audit.settings.commands import Limits
from cig_audit.store import read_run
from cig_core.loading import load_model
from cig_core.spec import ModelSpec
from cig_core.students.mlp import Group, Layout, Mlp
from tests.support.students import save_mlp
from tests.support.toys import Linear
from tests.support.world import TOYS

SERVED_TOYS = TOYS.with_name("served_toys.py")


def audited(world, retriever="with_text", out="run", **flags):
    """The folder of a small run with no attacks and no report."""
    spec = retriever if retriever is None or ":" in retriever else f"{TOYS}:{retriever}"
    usual = {"gallery": world.gallery, "queries": world.queries, "retriever": spec, "n": 200, "attack": "none"}
    with patch.object(plans, "refuse_idle"):  # an mlp student has no use for n
        audit(plans.run_plan(None, usual | {"out": world.root / out} | flags).runs[0], report=False)
    return world.root / out


def bounded_student(world, retriever=f"{TOYS}:linear", name="student"):
    """An mlp that computes the linear toy exactly, as relu(z) − relu(−z)."""
    network, weight = Mlp(Layout(groups=[Group(filters=48, kernel=8)], directions=24), 8, 24), Linear().weight.T
    (units,) = network.groups
    units.weight, units.bias = torch.cat([weight, -weight]), torch.cat([-weight, weight]).sum(dim=1) / 2
    network.mix, network.basis = torch.cat([torch.eye(24), -torch.eye(24)], dim=1), torch.eye(24)
    return save_mlp(world.root / name, network, load_model(ModelSpec(retriever=retriever)).teacher().fingerprint)


def guard_file(world, retriever, student=None):
    lines = [f'retriever = "{retriever}"', f'hardened = "{student}"' if student else ""]
    (world.root / "guard.toml").write_text("\n".join(lines))
    return world.root / "guard.toml"


def named(run):
    """The plug-in, denoiser and guard of a run, as its user must name them again."""
    local = read_run(run).local
    return {key: local[key] for key in ("retriever", "denoiser", "guard") if key in local}


def served_by(run, **keywords):
    return ServedRetriever(run, **named(run) | keywords)


@contextmanager
def running(app, limits=None):
    """A client of the app, which runs in a thread."""
    with reserve("127.0.0.1", 0) as reserved:
        reserved.listen()
        server = server_for(app, limits or Limits())
        thread = threading.Thread(target=server.run, args=([reserved],))
        address = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        thread.start()
        try:
            with httpx.Client(base_url=address, timeout=60, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def serving(retriever, token=None, on_loopback=True, **limits):
    return running(create_app(retriever, Limits(**limits), token, on_loopback), Limits(**limits))


def post(client, image, path="/search", **fields):
    return client.post(path, files={"image": image if isinstance(image, bytes) else image.read_bytes()}, data=fields)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
