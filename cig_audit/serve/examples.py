"""Audited queries that the page offers to try, each as the very request that was audited."""

import base64
from collections.abc import Iterator
from contextlib import suppress

from pydantic import BaseModel, Field

from cig_audit import thumbnails
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.serve.audited import Choice
from cig_audit.settings.run import DataSettings
from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture
from cig_core.data.queries import read_queries
from cig_core.errors import InputError
from reports.measures.views import covered_steps


class Example(BaseModel):
    id: str
    texts: list[str]
    exclude: list[str]
    gallery_id: str | None
    thumbnail: str
    targets: list[str] = Field(description="The right results; with no label, the plain retriever's first")
    steps: float | None = Field(
        description="Its certificate. Null once the audit is stale, or if the resize is not covered"
    )


def examples(choice: Choice, data: DataSettings, gallery: Gallery, is_stale: bool) -> Iterator[tuple[Example, Picture]]:
    """Certified or not. A run stores no whole picture, so a query whose picture is gone is passed over.

    A stored run may name any file, so a picture is offered only if it is the one that was audited.
    """
    records = {result.query.id: result.query for result in choice.run.results}
    certificates = {each.query: each for each in choice.certificates}
    try:
        if data.queries is None:
            queries = read_inputs(data).task.queries
        else:
            queries = read_queries(data.queries, gallery, data.keep_reference, data.encoding, strict=False).queries
    except InputError:
        return
    for query in queries:
        with suppress(InputError):
            if query.id not in certificates or query.reference.digest() != records[query.id].reference_digest:
                continue
            record, certificate = records[query.id], certificates[query.id]
            example = Example(
                id=query.id,
                texts=list(query.texts),
                exclude=[name for name in record.excluded if name in gallery.rows],
                gallery_id=None if query.reference_row is None else gallery.ids[query.reference_row],
                thumbnail="data:image/webp;base64,"
                + base64.b64encode(thumbnails.encode(query.reference.load())).decode(),
                targets=list(record.targets or [certificate.target]),
                steps=None if is_stale or certificate.upload_steps is None else covered_steps(certificate),
            )
            yield example, query.reference
