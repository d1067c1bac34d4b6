import numpy as np
import pytest
from PIL import Image, ImageOps

from nxd_generation.pictures.files import MAX_JPEG_SCANS, decode, open_picture
from nxd_generation.pictures.limits import MAX_BYTES, PictureError
from tests.pictures.drawn import header_only, noise, saved

RED, WHITE, GREY = (200, 30, 30), (255, 255, 255), (128, 128, 128)


def plain(mode="RGB", colour=RED):
    return Image.new(mode, (16, 8), colour)


def shown(given):
    picture = decode(open_picture(given))
    assert picture.mode == "RGB"
    return np.asarray(picture).astype(int)


FRAMES = {"save_all": True, "append_images": [plain(colour="blue")]}
AS_SAVED = {
    "jpeg": (saved(plain(), "JPEG"), RED),
    "progressive": (saved(plain(), "JPEG", progressive=True), RED),
    "cmyk": (saved(plain().convert("CMYK"), "JPEG"), RED),
    "broken tags": (saved(plain(), "JPEG", exif=b"Exif\0\0not tags"), RED),
    "mpo": (saved(plain(), "MPO", **FRAMES), RED),
    "motion photo": (saved(plain(), "JPEG") + b"\0\0\0\x18ftypmp42", RED),
    "webp": (saved(plain(), "WEBP"), RED),
    "animated webp": (saved(plain(), "WEBP", lossless=True, **FRAMES), RED),
    "animated png": (saved(plain(), **FRAMES), RED),
    "animated gif": (saved(plain(), "GIF", **FRAMES), RED),
    "bmp": (saved(plain(), "BMP"), RED),
    "palette": (saved(plain().quantize()), RED),
    "clear palette": (saved(plain().quantize(), transparency=0), WHITE),
    "clear colour": (saved(plain(), transparency=RED), WHITE),
    "half clear": (saved(plain("RGBA", (0, 0, 0, 127))), GREY),
    "clear webp": (saved(plain("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "grey": (saved(plain("L", 128)), GREY),
    "clear grey": (saved(plain("LA", (0, 0))), WHITE),
    "16 bits": (saved(plain("I;16", 128 * 257)), GREY),
    "1 bit": (saved(plain("1", 1)), WHITE),
    "integers in memory": (plain("I", 128), GREY),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_picture_looks_as_in_a_viewer(name):
    given, colour = AS_SAVED[name]
    assert np.abs(shown(given) - colour).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_upright_once(kind):
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[0x0112] = orientation
        data = saved(noise(), kind, exif=tags)
        expected = np.asarray(ImageOps.exif_transpose(open_picture(data)))
        assert np.array_equal(shown(data), expected)
        assert np.array_equal(shown(decode(open_picture(data))), expected)


def test_the_users_own_image_stays_as_it_was():
    picture = noise(600, 300)
    picture.info["note"] = 1
    assert decode(picture, 512).size == (512, 256)
    assert (picture.size, picture.info) == ((600, 300), {"note": 1})


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("given", "said"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"\0\0\0\x1cftypavif", "AVIF"),
        (b"\0\0\0\x18ftypmp42", "video"),
        (b'<?xml version="1.0"?>\n<svg xmlns="x"/>', "SVG"),
        (b"<!DOCTYPE html><svg/>", "web page"),
        (b"%PDF-1.7", "PDF"),
        (saved(plain(), "TIFF"), "TIFF"),
        (saved(plain(), "EPS"), "known format"),
        (b"hello", "known format"),
        (b"", "empty"),
        (saved(noise(), "JPEG")[:20], "cut short"),
        (saved(noise(), "JPEG")[:-200], "cut short"),
        (saved(noise())[:-200], "cut short"),
        (saved(noise(), "WEBP")[:-50], "cut short"),
        (saved(plain(), "JPEG") + b"\xff\xda" * MAX_JPEG_SCANS, "scans"),
        (header_only(9000, 9000), "9000 x 9000 pixels"),
        (header_only(10000, 10000), "10000 x 10000 pixels"),
        (header_only(60000, 60000), "more pixels than the limit"),
        (header_only(1, 201), "200 times"),
        (Image.new("RGB", (0, 0)), "0 x 0"),
        (np.zeros((2, 2)), "must be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(given, said):
    with pytest.raises(PictureError, match=said):
        shown(given)


def test_an_image_whose_file_is_closed_is_not_called_damaged(tmp_path):
    plain().save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as unread, Image.open(tmp_path / "a.png") as read:
        read.load()
    assert decode(read).getpixel((0, 0)) == RED
    with pytest.raises(PictureError, match="closed before it was read"):
        decode(unread)


def test_a_file_has_a_limit():
    with pytest.raises(PictureError, match="20 MiB"):
        open_picture(bytes(MAX_BYTES + 1))
