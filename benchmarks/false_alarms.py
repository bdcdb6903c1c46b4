"""The scan's false alarms on honest pictures, for docs/scanning.md.

    python -m benchmarks.false_alarms examples/photos.toml

Each picture is embedded once. Galleries and uploads are then drawn at random from those that no query uses as its
reference, and are probed with the queries, less their targets.
"""

import sys

import numpy as np
import torch

from cig_audit import Scanner
from cig_audit.scan.calibration import Calibration, joint_scores, on_scales
from cig_audit.scan.probes import Probes
from cig_audit.scan.signals import SIGNALS, Copies, VectorSignals
from cig_core.data.queries import Query

RATE, UPLOADS = 0.01, 1000
DRAWS = {380: 10, 12: 200, 100: 10, 40: 40}  # by the gallery's size


def measure(vectors, resaving, probe_vectors, probe_texts, towards_texts):
    probes = Probes([Query(str(i), None, "", ("",)) for i in range(len(probe_vectors))], probe_vectors, probe_texts)
    rng = np.random.default_rng(0)
    least_units = {name: signal.least_unit for name, signal in SIGNALS.items()}
    for size, draws in DRAWS.items():
        flagged, failed = [], 0
        for _ in range(draws):
            own, new = np.split(rng.permutation(len(vectors))[: size + UPLOADS], [size])
            copies = Copies.among(vectors[own])
            signals = VectorSignals(vectors[own], copies, probes, towards_texts)
            of_gallery = {**signals.measure(vectors[own], np.arange(size)), "resaving": resaving[own]}
            of_uploads = {**signals.measure(vectors[new], np.full(len(new), -1)), "resaving": resaving[new]}
            distinct = {name: values[copies.distinct] for name, values in of_gallery.items()}
            found = Calibration.of(distinct, least_units, RATE, copies.most_distinct)
            flagged.append(int((joint_scores(on_scales(of_uploads, found.scales)) > found.threshold).sum()))
            failed += bool((joint_scores(on_scales(of_gallery, found.scales)) > found.strict_threshold).any())
        print(
            f"{size} pictures: {failed} of {draws} galleries fail. Of {len(new)} uploads, {np.mean(flagged):.1f} are "
            f"flagged on average, {np.median(flagged):g} in the median, and {min(flagged)} to {max(flagged)}.",
            flush=True,
        )


@torch.no_grad()
def main(settings):
    scanner = Scanner(settings)
    resaving = scanner.picture_signals.measure(scanner.gallery.pictures, scanner.vectors)["resaving"]
    probes = scanner.probes
    rows = np.setdiff1d(np.arange(len(scanner.gallery)), [query.reference_row for query in probes.queries])
    measure(scanner.vectors[rows], resaving[rows], probes.vectors, probes.texts, scanner.towards_texts)


if __name__ == "__main__":
    main(*sys.argv[1:])
