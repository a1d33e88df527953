import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from gradbound.data.sources import check_options, open_source
from gradbound.errors import DataError


def scans(bits, shape=(12, 16)):
    return np.random.default_rng(0).integers(2**bits, size=(8, *shape)).astype(np.uint16)


def pairs(file):
    return [(Image.fromarray(pixels), i // 2 % 2) for i, pixels in enumerate(np.load(file))]


def save_with_pillow(pixels, path, **options):
    Image.fromarray(pixels).save(path, **options)


def save_48_bit_png(pixels, path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">2I5B", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, data, b"IEND"))))


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The training split, which is the first four images, and the note."""
    monkeypatch.setattr(Image, "pairs_for_tests", pairs, raising=False)

    def read(images, kind="png", save=save_with_pillow, **options):
        if kind == "dataset":
            np.save(tmp_path / "train.npy", images[:4])
            np.save(tmp_path / "test.npy", images[4:])
            name, test = "custom", {"file": "test.npy"}
            options |= {"_target_": "PIL.Image.pairs_for_tests", "file": "train.npy", "test": test}
        else:
            for i, pixels in enumerate(images):
                path = tmp_path / ("test" if i >= 4 else "train") / "aabb"[i % 4] / f"{i}.{kind}"
                path.parent.mkdir(parents=True, exist_ok=True)
                save(pixels, path)
            name, options["path"] = "folder", str(tmp_path)
        source = open_source(name, check_options(name, options), None)
        return source.split("train"), source.note

    return read


@pytest.mark.parametrize("kind", ["png", "tif", "pgm", "dataset"])
@pytest.mark.parametrize("bits", [8, 12])
def test_scans_that_use_few_of_their_bits_need_the_number(kind, bits, read):
    images = scans(bits)
    with pytest.raises(DataError, match=rf"nearly black.*{images.max():,}.*dataset\.pixel_bits"):
        read(images, kind)
    train, note = read(images, kind, pixel_bits=bits)
    assert train.floats()[:, 0] == pytest.approx(images[:4] / (2**bits - 1))
    assert f"divided by {2**bits - 1:,}" in note
    with pytest.raises(DataError, match="pixel_bits=7 allows 0 to 127"):
        read(images, kind, pixel_bits=7)


def test_a_saturated_pixel_does_not_hide_a_dark_scan(read):
    images = scans(12)
    images[:, 0, 0] = 65_535
    with pytest.raises(DataError, match="nearly black"):
        read(images)


@pytest.mark.parametrize("kind", ["png", "dataset"])
def test_images_that_use_all_16_bits_need_no_setting(kind, read):
    train, note = read(scans(16), kind)
    assert (train.x[:, 0] == scans(16)[:4] >> 8).all() and "top 8 bits" in note
    train, _ = read(scans(16), kind, pixel_bits=16)
    assert train.floats()[:, 0] == pytest.approx(scans(16)[:4] / 65_535)


def test_no_image_changes_the_scale_of_another(read):
    images = scans(10)
    before, _ = read(images, pixel_bits=12)
    images[0] = 4095
    assert (read(images, pixel_bits=12)[0].x[1:] == before.x[1:]).all()


def test_dark_8_bit_images_are_left_alone_beside_deeper_ones(read):
    dark = scans(2).astype(np.uint8)
    assert (read(dark)[0].x[:, 0] == dark[:4]).all()
    train, _ = read([dark[0], *scans(12)[1:]], pixel_bits=12)
    assert train.floats()[:2, 0] == pytest.approx(np.stack([dark[0] / 255, scans(12)[1] / 4095]))


@pytest.mark.parametrize("kind", ["png", "tif"])
def test_deep_images_are_turned_and_resized(kind, read):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3

    def save(pixels, path):
        save_with_pillow(pixels, path, exif=exif)

    train, _ = read(scans(12), kind, save, pixel_bits=12)
    assert train.x[:, 0] == pytest.approx(scans(12)[:4, ::-1, ::-1] / 4095)
    train, _ = read(np.full((8, 6, 6), 819, np.uint16), kind, pixel_bits=12, size=2)
    assert train.x == pytest.approx(np.full((4, 1, 2, 2), 0.2))


def test_16_bit_colour_of_which_pillow_drops_the_low_bits(read):
    with pytest.raises(DataError, match="nearly black"):
        read(scans(12, (4, 5, 3)), save=save_48_bit_png)
    with pytest.raises(DataError, match="only the top 8"):
        read(scans(12, (4, 5, 3)), save=save_48_bit_png, pixel_bits=12)
    train, _ = read(scans(16, (4, 5, 3)), save=save_48_bit_png)
    assert (train.x == scans(16, (4, 5, 3))[:4].transpose(0, 3, 1, 2) >> 8).all()


def test_float_and_32_bit_images_of_a_dataset_are_not_clipped(read):
    floats = (scans(8) / 255).astype(np.float32)
    assert (read(floats, "dataset")[0].x[:, 0] == floats[:4]).all()
    with pytest.raises(DataError, match="unknown range"):
        read(scans(12).astype(np.int32), "dataset")
    train, _ = read(scans(12).astype(np.int32), "dataset", pixel_bits=12)
    assert train.x[:, 0] == pytest.approx(scans(12)[:4] / 4095)
