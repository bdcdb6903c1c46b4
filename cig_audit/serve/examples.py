"""Audited queries that the page offers to try, each as the very request that was audited."""

import base64
from dataclasses import dataclass

from pydantic import BaseModel

from cig_audit import thumbnails
from cig_audit.pipeline.inputs import read_inputs
from cig_audit.settings.run import DataSettings
from cig_core.data.gallery import Gallery
from cig_core.data.pictures import Picture
from cig_core.data.queries import read_queries
from cig_core.errors import InputError
from reports.records import Run

_MOST = 8


class Example(BaseModel):
    id: str
    texts: list[str]
    exclude: list[str]
    gallery_id: str | None
    thumbnail: str


@dataclass(frozen=True)
class AuditedQuery:
    example: Example
    picture: Picture


def audited_queries(run: Run, data: DataSettings, gallery: Gallery) -> dict[str, AuditedQuery]:
    """The run's first few, certified or not. It stores no whole picture, so there are none once its queries are gone.

    A stored run may name any file, so a picture is offered only if it is the one that was audited.
    """
    audited, offered = {result.query.id: result.query.reference_digest for result in run.results}, {}
    try:
        if data.queries is None:
            task = read_inputs(data).task
        else:
            task = read_queries(data.queries, gallery, data.keep_reference, data.encoding)
        ids = task.gallery.ids
        for query in [query for query in task.queries if query.id in audited][:_MOST]:
            if query.reference.digest() == audited[query.id]:
                example = Example(
                    id=query.id,
                    texts=list(query.texts),
                    exclude=[ids[row] for row in query.excluded],
                    gallery_id=None if query.reference_row is None else ids[query.reference_row],
                    thumbnail=_address_of(query.reference),
                )
                offered[query.id] = AuditedQuery(example, query.reference)
    except InputError:
        return {}
    return offered


def _address_of(picture: Picture) -> str:
    return "data:image/webp;base64," + base64.b64encode(thumbnails.encode(picture.load())).decode()
