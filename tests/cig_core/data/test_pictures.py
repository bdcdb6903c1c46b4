"""A picture is read as Chromium shows it, within one set of limits."""

import base64
import io
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from cig_core.data.gallery import scan
from cig_core.data.pictures import Picture, PictureTooLarge, checked_background, read_picture
from cig_core.errors import InputError
from tests.support.chromium import chromium
from tests.support.picture_files import (
    QUARTERS,
    chunk,
    exif,
    jpeg,
    jpeg_of_many_scans,
    jpeg_with,
    keyed_png,
    png,
    saved,
    tiff,
)
from tests.support.world import ROOT

XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
RESOLUTION_UNIT = (0x0128, 3, 1, struct.pack("<I", 2))
ANIMATION = {"save_all": True, "append_images": [Image.fromarray(255 - QUARTERS)], "duration": 60_000}

FILES = {
    **{f"jpeg turned {way}": jpeg_with(exif(orientation=way)) for way in range(10)},
    "jpeg with the resolution -1/0": jpeg_with(
        exif((0x011A, 10, 1, struct.pack("<I", 50)), RESOLUTION_UNIT, tail=struct.pack("<ii", -1, 0))
    ),
    "jpeg with a resolution in words": jpeg_with(exif((0x011A, 2, 4, b"abc\0"), RESOLUTION_UNIT)),
    "jpeg with a resolution of one byte": jpeg_with(exif((0x011A, 1, 1, b"\1\0\0\0"), RESOLUTION_UNIT)),
    "jpeg whose maker is a fraction": jpeg_with(exif((0x010F, 5, 1, struct.pack("<I", 38)), tail=bytes(8))),
    "jpeg with a tag that points outside": jpeg_with(exif((0x010F, 2, 500, struct.pack("<I", 9999)))),
    "jpeg with an orientation of the wrong type": jpeg_with(exif((0x0112, 4, 1, b"\6\0\0\0"), orientation=None)),
    "jpeg with exif cut short": jpeg_with(exif(RESOLUTION_UNIT)[:26]),
    "jpeg with exif that is not": jpeg_with(b"nothing of the kind"),
    "jpeg with two exif blocks": jpeg((0xE1, b"Exif\0\0" + exif()), (0xE1, b"Exif\0\0" + exif(orientation=3))),
    "jpeg turned only by xmp": jpeg((0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP)),
    "jpeg with a stump of jfif": jpeg((0xE0, b"JFIF\0")),
    "jpeg with a stump of a profile": jpeg((0xE2, b"ICC_PROFILE\0")),
    "jpeg with a stump from photoshop": jpeg((0xED, b"Photoshop 3.0\08BIM\x04\x04")),
    "jpeg with a video after it": jpeg() + b"ftypmp42" * 100,
    "progressive jpeg": saved("JPEG", progressive=True, quality=95, exif=b"Exif\0\0" + exif()),
    "png turned": png(chunk(b"eXIf", exif())),
    "png with exif after its pixels": png(after=chunk(b"eXIf", exif())),
    "png turned only by xmp": png(chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP)),
    "png with a damaged text": png(chunk(b"tEXt", b"Title\0x", damaged=True)),
    "png with a huge text": png(chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3_000_000)))),
    "png with a damaged profile": png(chunk(b"iCCP", b"name\0\1rubbish")),
    "png with a stump of a resolution": png(chunk(b"pHYs", b"\0\0")),
    "png with no end": png()[:-12],
    "animated png": saved("PNG", **ANIMATION),
    "animated png with a cover": saved("PNG", default_image=True, **ANIMATION),
    **{f"{bits}-bit grey png with a transparent level": keyed_png(bits, [1], [0]) for bits in (1, 2, 4, 8, 16)},
    "16-bit grey png with a high transparent level": keyed_png(16, [40_000], [40_001]),
    "16-bit colour png with a transparent colour": keyed_png(16, [300, 9_000, 40_000], [300, 9_000, 40_001]),
    "webp with exif": saved("WEBP", lossless=True, exif=exif()),
    "webp with exif that is not": saved("WEBP", lossless=True, exif=b"nothing of the kind"),
    **{f"avif turned {way}": saved("AVIF", exif=b"Exif\0\0" + exif(orientation=way)) for way in (2, 5, 6)},
    "animated gif": saved("GIF", **ANIMATION),
    "bmp": saved("BMP"),
    "icon": saved("ICO", sizes=[(64, 32)]),
}
DRAW = """async source => {
    const image = new Image();
    image.src = source;
    try { await image.decode(); } catch { return null; }
    const canvas = Object.assign(document.createElement("canvas"), {width: image.width, height: image.height});
    const context = canvas.getContext("2d");
    context.fillStyle = "white";
    context.fillRect(0, 0, image.width, image.height);
    context.drawImage(image, 0, 0);
    return canvas.toDataURL();
}"""


def quarters(image):
    """Its size, and the colour in the middle of each quarter."""
    middles = [(x * image.width // 4, y * image.height // 4) for y in (1, 3) for x in (1, 3)]
    return image.size, np.array([image.convert("RGB").getpixel(middle) for middle in middles], int)


def test_pictures_are_read_as_chromium_shows_them():
    with chromium() as browser:
        page = browser.new_page()
        drawn = {
            name: page.evaluate(DRAW, f"data:image/png;base64,{base64.b64encode(data).decode()}")
            for name, data in FILES.items()
        }
    wrong = {}
    for name, data in FILES.items():
        if drawn[name] is None:
            wrong[name] = "not shown"
            continue
        size, colours = quarters(Image.open(io.BytesIO(base64.b64decode(drawn[name].partition(",")[2]))))
        try:
            our_size, ours = quarters(read_picture(data))
        except InputError as error:
            wrong[name] = str(error)
            continue
        if our_size != size or abs(ours - colours).max() > 8:
            wrong[name] = (our_size, ours.tolist(), size, colours.tolist())
    assert wrong == {}


@pytest.mark.parametrize("name", ["jpeg with the resolution -1/0", "jpeg whose maker is a fraction", "png turned"])
def test_a_picture_is_the_same_however_it_arrives(tmp_path, name):
    path = tmp_path / "picture"
    path.write_bytes(FILES[name])
    opened = Image.open(path)
    for image in (Picture(path).load(), *map(read_picture, (str(path), FILES[name], opened, read_picture(opened)))):
        assert abs(np.asarray(image, int) - np.rot90(QUARTERS, -1)).mean() < 2
    assert opened.size == (64, 32)


def test_a_jpeg_needs_no_end_marker():
    assert read_picture(jpeg()[:-2]) == read_picture(jpeg())


def test_a_tiff_is_turned_once():
    data = saved("TIFF", tiffinfo={0x0112: 6})
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.array_equal(read_picture(source), np.rot90(QUARTERS, -1))


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
@pytest.mark.parametrize("share", [0.5, 0.98])
def test_a_jpeg_that_is_cut_off_in_its_pixels_is_refused(rng, tmp_path, options, share):
    data = saved("JPEG", rng.integers(256, size=(64, 64, 3), dtype=np.uint8), **options)
    (tmp_path / "cut.jpg").write_bytes(data[: int(share * len(data))])
    assert "cut.jpg: not a readable image" in Picture(tmp_path / "cut.jpg").problem(decode=True)


@pytest.mark.parametrize(
    ("size", "limit", "error", "message"),
    [((1, 300), None, InputError, "200 times"), ((40, 40), 1000, PictureTooLarge, "more than 1,000 pixels")],
)
def test_one_set_of_limits(tmp_path, size, limit, error, message):
    image, path = Image.new("RGB", size), tmp_path / "odd.png"
    image.save(path)
    for source in (image, path, path.read_bytes()):
        with pytest.raises(error, match=message):
            read_picture(source, max_pixels=limit)


def test_the_limit_cannot_be_raised():
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 11_000, 11_000, 8, 2, 0, 0, 0))
    with pytest.raises(PictureTooLarge, match="120,000,000"):
        read_picture(png()[:8] + header + png()[33:], max_pixels=10**10)


def icon_around(picture):
    return struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(picture), 22) + picture


def run_length_bitmap(side):
    header = struct.pack("<2s3I3I2H6I", b"BM", 0, 0, 62, 40, side, side, 1, 8, 1, 0, 0, 0, 2, 0)
    return header + bytes(4) + b"\1\2\3\0" + b"\1\0\0\0" * side


SCANS, GIF = jpeg_of_many_scans(101), saved("GIF")
COSTLY = {
    "jpeg": (SCANS, "101 scans"),
    "jpeg with an end in a comment": (SCANS.replace(b"\xff\xda", b"\xff\xfe\0\4\xff\xd9\xff\xda"), "101 scans"),
    "large jpeg": (jpeg_of_many_scans(30, 2000), "30 scans"),
    "jpeg of segments": (jpeg(*[(0xFE, b"")] * 100_001), "100,000 parts"),
    "png of chunks": (png(chunk(b"IDAT", b"") * 100_001), "100,000 parts"),
    "gif of comments": (GIF[:25] + b"!\xfe" + b"\1x" * 60_000 + b"\0" + GIF[25:], "100,000 parts"),
    "icon that understates": (icon_around(saved("PNG", np.zeros((1500, 1500), bool))), "in an icon"),
    "run-length bmp": (run_length_bitmap(1500), "slow to read"),
    "ppm with an odd range": (b"P6 1500 1500 100\n", "slow to read"),
    "ppm of comments": (b"P2 1 1 255\n" + b"#\n" * 2000 + b"0", "comments"),
    "tiff with a huge tile": (tiff({259: (3, 1, 8), 322: (4, 1, 2**14), 323: (4, 1, 2**14), 324: (4, 1, 8)}), "tiles"),
    "tiff of strips": (tiff({273: (1, 500_000, 200), 278: (4, 1, 1)}, bytes(500_000)), "header"),
    "tiff whose strips overlap": (
        tiff({259: (3, 1, 8), 273: (1, 16, 200), 278: (4, 1, 1), 279: (3, 16, 216)}, bytes(16) + b"\xf0\0" * 16),
        "overlap",
    ),
    "tiff around a jpeg": (tiff({259: (3, 1, 7), 273: (4, 1, 200), 279: (4, 1, len(SCANS))}, SCANS), "101 scans"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_what_would_be_costly_is_refused_before_it_is_decoded(name, monkeypatch):
    data, message = COSTLY[name]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    with pytest.raises(PictureTooLarge, match=message):
        read_picture(data, max_pixels=4_000_000)


def test_what_is_within_the_limits_is_read():
    for data in (jpeg_of_many_scans(100), jpeg() + b"\xff\xda\0\2" * 200, run_length_bitmap(16), b"P2 1 1 9 #\n0"):
        assert read_picture(data).tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()
    for options in ({"compression": "jpeg"}, {"compression": "tiff_lzw"}, {"big_tiff": True}):
        assert abs(np.asarray(read_picture(saved("TIFF", **options)), int) - QUARTERS).mean() < 2


def test_a_phones_heic_is_read_upright_or_names_its_extra(tmp_path, monkeypatch):
    """The file holds QUARTERS, and says to turn them clockwise."""
    shutil.copy(ROOT / "tests" / "support" / "turned.heic", tmp_path / "IMG_1.HEIC")
    (picture,) = scan(tmp_path).pictures
    size, colours = quarters(picture.load())
    assert (size, abs(colours - quarters(Image.fromarray(np.rot90(QUARTERS, -1)))[1]).max() < 8) == ((32, 64), True)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    assert "cig-audit[heif]" in picture.problem()


def test_damage_anywhere_is_bad_input_or_harmless(rng):
    refused = 0
    for data in (jpeg_with(exif()), png(), *(saved(kind) for kind in ("WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM"))):
        for place in rng.integers(min(len(data), 200), size=25):
            for damaged in (data[:place], data[:place] + b"\xff" + data[place + 1 :]):
                try:
                    assert read_picture(damaged, max_pixels=10**5).mode == "RGB"
                except InputError:
                    refused += 1
    assert refused >= 8 * 20


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_a_large_picture_is_read_in_little_memory_or_refused_by_name(tmp_path):
    """The picture takes 64 MB. Memory is capped at three times that, and then at one and a half times."""
    Image.new("RGBA", (4000, 4000), (9, 9, 9, 0)).save(tmp_path / "large.png", compress_level=1)
    script = """
import resource, sys
from cig_core.data.gallery import scan
from cig_core.data.pictures import PictureTooLarge, read_picture
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
for spare in (192_000_000, 96_000_000):
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, used + spare))
    try:
        print(read_picture(sys.argv[1]).getpixel((3999, 3999)))
    except PictureTooLarge as error:
        print(error)
"""
    ran = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "large.png"], cwd=ROOT, capture_output=True, text=True
    )
    assert ran.stdout.splitlines() == [
        "(255, 255, 255)",
        f"{tmp_path / 'large.png'}: there is not enough memory to read it; scale it down",
    ], ran.stderr


@pytest.mark.parametrize(
    ("background", "colour"),
    [("WHITE", (224, 214, 204)), ("black", (20, 10, 0)), ("#0000ff", (20, 10, 204)), ("None", (100, 50, 0))],
)
def test_the_background_is_a_choice(tmp_path, background, colour):
    Image.new("RGBA", (4, 4), (100, 50, 0, 51)).save(tmp_path / "faint.png")
    picture = Picture(tmp_path / "faint.png", background=checked_background(background))
    assert picture.load().getpixel((0, 0)) == colour
    assert (picture.digest() == Picture(picture.path).digest()) == (background == "WHITE")


@pytest.mark.parametrize("background", ["", "whit", "#ffffff00", "rgb(300, 0, 0)"])
def test_a_background_must_be_a_colour(background):
    with pytest.raises(InputError, match="the background"):
        checked_background(background)
