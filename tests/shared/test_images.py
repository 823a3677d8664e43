import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from flcs_shared.errors import InputError
from flcs_shared.images import files
from flcs_shared.images.resize import area_resize, default_size, parse_size, resize
from flcs_shared.images.times import capture_time

RGB = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
GREY = RGB[..., 0]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_listing_is_natural_nested_and_skips_clutter(tmp_path):
    wanted = ["2021/9/a.png", "2021/10/a.png", "img2.JPG", "Img3.jpeg", "img10.jpg", "été 1.TIFF"]
    touch(tmp_path, *wanted, ".DS_Store", "._img2.JPG", ".thumbs/x.jpg", "notes.txt")
    (tmp_path / "2021/loop").symlink_to(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in files.list_images(tmp_path)] == wanted


def test_empty_and_missing_folders_name_the_cause(tmp_path):
    with pytest.raises(InputError, match="no images"):
        files.list_images(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        files.list_images(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("deep.tif", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.fromarray(np.dstack([RGB, 0 * GREY])), 0 * RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("palette.png", Image.fromarray(RGB // 128 * 255).quantize(8), RGB // 128 * 255),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(files.read_image(tmp_path / name), expected)


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(files.read_image(tmp_path / f"a.{suffix}"), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
def test_a_file_cut_short_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 30, 37):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"empty|damaged"):
            files.read_image(path)


@pytest.mark.parametrize("side", [9_500, 20_000])
def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, side):
    (tmp_path / "a.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    with pytest.raises(InputError, match="million pixels"):
        files.read_image(tmp_path / "a.pgm")


def test_default_size_keeps_the_aspect_and_never_enlarges():
    assert resize(np.zeros((972, 1296, 3), np.uint8)).shape == (480, 640, 3)
    assert default_size(1920, 1080) == (640, 360)
    assert default_size(320, 200) == (320, 200)


def test_resize_is_the_exact_area_mean():
    rng = np.random.default_rng(1)
    for width, height in rng.integers(1, 45, (20, 2)).tolist():
        fine = RGB.repeat(height, 0).repeat(width, 1)
        exact = fine.reshape(height, RGB.shape[0], width, RGB.shape[1], 3).mean(axis=(1, 3))
        assert np.abs(area_resize(RGB, width, height) - exact).max() <= 0.501


@pytest.mark.parametrize("text", ["640", "0x480", "-1x5", "axb", "99999x99999", ""])
def test_bad_sizes(text):
    with pytest.raises(InputError, match="640x480"):
        parse_size(text)


@pytest.fixture
def two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "name",
    [
        "20210707T163550Z.jpg",
        "000012_20210707T163550Z.png",
        "site_2021_07_07_183550.jpg",
        "IMG_20210707_183550.JPG",
        "PXL_20210707_183550123.jpg",
        "Tray031_2021-07-07--18-35-50_top_19.png",
        "2021-07-07T17:35:50+01:00.jpg",
        "1625675750.jpg",
        "2021/07/07/183550.jpg",
        "2021-07-07/18-35-50.jpg",
    ],
)
def test_time_from_the_name(two_hours_east, name):
    assert capture_time(Path(name)) == datetime(2021, 7, 7, 16, 35, 50, tzinfo=UTC)


@pytest.mark.parametrize(
    "name",
    ["img10.jpg", "20211399T163550Z.jpg", "2021-07-07.jpg", "2021-07-07/0001.jpg", "20210707_0012.jpg"],
)
def test_names_without_a_time(name):
    assert capture_time(Path(name)) is None


def test_time_from_exif(tmp_path, two_hours_east):
    for hour, fields in ((16, {}), (13, {0x9011: "+05:00"})):
        exif = Image.Exif()
        exif[0x8769] = {0x9003: "2021:07:07 18:35:50", **fields}
        Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
        assert capture_time(tmp_path / "a.jpg") == datetime(2021, 7, 7, hour, 35, 50, tzinfo=UTC)
