"""What one query costs in an audit with an mlp student, beside open_clip alone. Times are CPU times.

    python -m benchmarks.audit_speed examples/shoes.toml STUDENT

The settings must be for OpenAI's ViT-B-32, and the gallery's embeddings should be in the cache.
"""

import sys
import tempfile
import time
from pathlib import Path

import open_clip
import torch

import cig_audit
from cig_audit.audit.query import Auditor
from cig_audit.audit.recorder import Recorder
from cig_audit.pipeline.bounded import BoundedSearch
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.settings.plans import run_plan

BATCH = 32


def timed(owner, name):
    """A list that gets the start and the end of each call of a method."""
    method, calls = getattr(owner, name), []

    def wrapper(*given):
        start = time.process_time()
        result = method(*given)
        calls.append((start, time.process_time()))
        return result

    setattr(owner, name, wrapper)
    return calls


@torch.no_grad()
def open_clip_alone(queries):
    """Seconds for a picture, from its file, and for a text, each in a batch."""
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", pretrained="openai")
    tokenizer, times = open_clip.get_tokenizer("ViT-B-32"), []
    for batch in (queries[:2], queries[:BATCH]):  # the first warms it up
        start = time.process_time()
        model.eval().encode_image(torch.stack([transform(query.reference.load()) for query in batch]))
        middle = time.process_time()
        model.encode_text(tokenizer([query.texts[0] for query in batch]))
        times = [(middle - start) / len(batch), (time.process_time() - middle) / len(batch)]
    return times


def main(config, student):
    audits, proofs, searches = timed(Auditor, "audit"), timed(BoundedSearch, "observe"), timed(Recorder, "certify")
    with tempfile.TemporaryDirectory() as out:
        flags = {"hardened": student, "k": [10], "attack": "none", "out": out}
        cig_audit.run(config, **flags)
        picture, text = open_clip_alone(read_inputs(run_plan(Path(config), flags).runs[0].data).task.queries)
    query = (audits[-1][0] - audits[1][0]) / (len(audits) - 2)  # with its thumbnails and its saving
    certificate = sum(end - start for start, end in proofs + searches) / len(proofs)
    print(f"open_clip: a picture takes {1000 * picture:.0f} ms, and a text {1000 * text:.0f} ms")
    print(f"One more query: {1000 * query:.0f} ms, {query / (picture + text):.2f} times a picture and a text")
    print(f"Its certificate: {1000 * certificate:.0f} ms, {certificate / picture:.2f} times a picture")


if __name__ == "__main__":
    main(*sys.argv[1:])
