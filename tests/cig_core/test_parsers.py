"""The parsers that are our own: any input gives the right value or a named error, in little time and memory."""

import csv
import io
import json
import signal
import tracemalloc
from contextlib import contextmanager, suppress
from functools import cache

import httpx
import openpyxl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cig_core.connectors.service import Service
from cig_core.credentials import published
from cig_core.data.gallery import Gallery
from cig_core.data.headers import jpeg_scans, orientation, strip_metadata
from cig_core.data.pictures import read_picture
from cig_core.data.queries import read_queries
from cig_core.data.tables import read_table
from cig_core.data.text import prepared
from cig_core.errors import InputError, QueryError
from cig_core.indexes.ids import read_ids
from cig_core.service_spec import ServiceSpec
from tests.support.picture_files import chunk, exif, jpeg, jpeg_of_many_scans, jpeg_with, png, saved

many = settings(max_examples=60)


@contextmanager
def capped(seconds=5, megabytes=50):
    """In CPU time, and in what Python allocates."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"it took more than {seconds} s"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "table.csv"


def pieces(*parts):
    return st.lists(st.sampled_from(parts) | st.text(max_size=2), max_size=25).map("".join)


@st.composite
def damaged(draw, *files):
    data = draw(st.sampled_from(files))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, min(len(data), 250)))
        data = data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 4)) :]
    return data


@many
@given(damaged(jpeg_with(exif()), png(chunk(b"eXIf", exif())), saved("TIFF"), saved("ICO"), saved("GIF")))
def test_a_damaged_picture_is_read_or_refused(data):
    with capped(), suppress(InputError):
        assert read_picture(data, max_pixels=10**5).mode == "RGB"


@given(st.lists(st.tuples(st.integers(0xE1, 0xED), st.binary(max_size=20) | st.just(b"\xff\xda\0\2\xff\xd9"))))
def test_metadata_changes_no_pixel_and_no_scan(segments):
    with_chunks = png(b"".join(chunk(b"tEXt", content) for _, content in segments))
    with capped():
        assert strip_metadata(jpeg(*segments))[0] == jpeg()
        assert strip_metadata(with_chunks)[0] == png()
        assert jpeg_scans(jpeg(*segments).replace(jpeg()[2:], jpeg_of_many_scans(9)[2:])) == 9


@given(st.integers(1, 8), st.sampled_from("<>"), st.dictionaries(st.sampled_from([270, 271, 305]), st.text("ab")))
def test_the_orientation_is_what_pillow_wrote(way, order, others):
    written = Image.Exif()
    written.endian = order
    written.update(others | {0x0112: way})
    assert orientation(written.tobytes()) == way


@many
@given(damaged(exif(), b"II+\0\x08\0\0\0" + b"\xff" * 16))
def test_any_exif_gives_an_orientation(block):
    with capped():
        assert 1 <= orientation(block) <= 8


CELLS = pieces(",", ";", "\t", "|", '"', "\n", "\r\n", "é", "x").map(lambda text: f"<{text.replace(chr(0), '')}>")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), st.sampled_from(",;\t|{"), st.booleans())
def test_a_table_reads_back_as_the_standard_library_wrote_it(file, rows, delimiter, in_utf_16):
    records, text = [dict(zip(("id", "text"), row, strict=True)) for row in rows], io.StringIO()
    if delimiter == "{":
        json.dump(records, text)
    else:
        csv.writer(text, delimiter=delimiter).writerows([("id", "text"), *rows])
    file.write_bytes(text.getvalue().encode("utf-16" if in_utf_16 else "utf-8"))
    with capped():
        table = read_table(file, lambda cells: list(cells) == ["id", "text"])
    assert ([row.cells for row in table.rows], table.problems) == (records, [])


@many
@given(st.sampled_from(["", "reference,id\n", '[{"reference":']), pieces(*'{}[]:,;"\n\r\0/', "id", "a", "null", "```"))
def test_any_text_is_a_table_or_is_refused(file, start, rest):
    file.write_bytes((start + rest).encode())
    with capped(), suppress(InputError):
        assert all(read_ids(file).names)
    with capped(), suppress(InputError):
        assert read_queries(file, Gallery(["a", "b"], ())).queries


def far_cells(rows, column):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.cell(row, column, "x")
    book.save(data)
    return data.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        lambda: ("reference," + ",".join(map(str, range(30_000))) + "\na" * 3000).encode(),
        lambda: b"reference\n" + b"0" * 100_000 + b"x",
        lambda: far_cells(range(1, 1000), 16_384),
    ],
    ids=["wide", "zeros", "far columns"],
)
def test_a_small_file_is_no_large_job(file, content):
    file.write_bytes(content())
    with capped(), pytest.raises(InputError):
        read_queries(file, Gallery(["a", "b"], ()))


@cache
def service_of(**keys):
    return Service(ServiceSpec(url="http://127.0.0.1/never-asked", **keys), torch.device("cpu"))


def answered(content, **keys):
    service = service_of(**keys)
    service.client.request = lambda *_, **__: httpx.Response(200, content=json.dumps(content))
    image = torch.zeros(1, 3, 1, 1)
    return service.embed_gallery(image)[0] if "embedding" in keys else service.search(image, ("",), 99)[0]


SCALARS = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=2)
JSON = st.recursive(
    SCALARS,
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.sampled_from(["id", "votes", "score"]), each),
    max_leaves=6,
)


@many
@given(JSON, st.sampled_from(["results", "results[].id", "results[?score > `0`].id", "sort_by(results, &score)[].id"]))
def test_any_answer_is_read_or_is_an_error(results, path):
    with capped(), suppress(QueryError, InputError):
        assert all(type(name) is str and name for name in answered({"results": results}, ids=path))
    with capped(), suppress(QueryError, InputError):
        assert answered({"results": results}, embedding=path).ndim == 1


@given(st.lists(st.sampled_from([{}, None, {"id": None}, {"id": ""}, {"ID": 1}, "text", True]), max_size=9))
def test_whatever_stands_before_the_target_counts(hits):
    assert answered({"results": [*hits, {"id": "target"}]}).index("target") == len(hits)


@many
@given(pieces("https://", "h", "/", "\\", "C:", "?", "a=", "&", "#", "@", ":", " ", "'", "\xa0", "\u0301"))
def test_any_text_is_prepared_once_and_published_without_secrets(text):
    with capped():
        assert prepared(prepared(text)) == prepared(text)
        assert "s3cret" not in published(f"{text} https://u:s3cret@h/p?x=s3cret /s3cret/file")
