"""Loads what a run audited, and refuses what has changed since: the certificates would not be about it."""

from certify.samples import WHOLE_GALLERY
from cig_audit.config.settings import Settings
from cig_audit.prepare.inputs import GallerySource, read_gallery, read_inputs
from cig_audit.prepare.retriever import AuditedRetriever
from cig_audit.prepare.unchanged import answers_as_before
from cig_core.errors import InputError
from reports.records import Run


def unchanged_retriever(run: Run, settings: Settings) -> AuditedRetriever:
    """It runs the code that the settings name."""
    retriever, audited = AuditedRetriever.load(settings.retriever, settings.machine.batch_size), run.provenance
    same_weights = retriever.weights_digest() == audited.hashes["weights"]
    if not (same_weights and answers_as_before(retriever, settings, audited)):
        what = "the model or its student" if settings.retriever.hardened else "the retriever"
        raise InputError(f"{what} has changed since the audit, so the certificates are not about it")
    if retriever.may_change and retriever.student is None and audited.fingerprint is not None:
        # Only up to this size did the audit check that no copy's answer depends on the others in its batch.
        batches = retriever.smoothed_batches
        batches.size = min(batches.size, audited.fingerprint.batch_size)
    return retriever


def unchanged_gallery(run: Run, settings: Settings) -> GallerySource:
    source = _benchmark_gallery(settings) if settings.data.dataset else read_gallery(settings.data)
    searcher = source.index.searcher if source.index else None
    before, now = run.provenance.serving_index, searcher.description if searcher else ""
    if before != now:
        raise InputError(
            f"the search has changed since the audit: it was {before or 'exact'}, and is now {now or 'exact'}. "
            "Another search needs a new audit"
        )
    for name, value in source.hashes().items():
        if run.provenance.hashes.get(name) != value:
            raise InputError(
                f"the {name} has changed since the audit. One new item can void any certificate; audit again"
            )
    return source


def _benchmark_gallery(settings: Settings) -> GallerySource:
    """Its annotations define it."""
    inputs = read_inputs(settings.data)
    size = len(inputs.source.gallery)
    for query in inputs.task.queries:
        rows = query.scopes.get(WHOLE_GALLERY)
        if rows is not None and len(rows) < size:
            raise InputError(
                "this benchmark's queries each search a part of the gallery; audit one --category to serve"
            )
    return inputs.source
