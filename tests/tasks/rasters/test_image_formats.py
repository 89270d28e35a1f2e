"""Image files as satellites, microscopes and their programs write them."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tdtrain.errors import UsageError
from tdtrain.tasks.rasters import choose_bands, read_raster
from tdtrain.tasks.values import ValueRules

RNG = np.random.default_rng(0)
BANDS = RNG.integers(0, 4000, (32, 48, 5)).astype(np.uint16)
BYTES = (BANDS >> 4).astype(np.uint8)
FIRST = np.moveaxis(BANDS, -1, 0)
GREY = {"photometric": "minisblack"}


def tiff(*pages, **options):
    """Each page is its values and its own options."""
    with tifffile.TiffWriter(file := io.BytesIO(), **options) as writer:
        for values, own in pages:
            writer.write(values, **own)
    return file.getvalue()


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def channels(data, bands="all"):
    return read_raster(data, first_page=bands == "visible").channels(bands, ValueRules(), "It")[0]


def with_overviews(**options):
    own = GREY | {"planarconfig": "contig"} | options
    return tiff((BANDS, own | {"subfiletype": 0}), (BANDS[::2, ::2], own), (BANDS[::4, ::4], own))


LAYOUTS = {
    "interleaved": lambda: tiff((BANDS, GREY | {"planarconfig": "contig"})),
    "planar": lambda: tiff((FIRST, GREY | {"planarconfig": "separate"})),
    "RGB and further bands": lambda: tiff((BANDS, {"photometric": "rgb", "extrasamples": [2, 0]})),
    "an array with its bands last": lambda: tiff((BANDS, {})),
    "an array with its bands first": lambda: tiff((FIRST, {})),
    "plain pages": lambda: tiff((FIRST, {"metadata": None})),
    "pages written one by one": lambda: tiff(*((band, {}) for band in FIRST)),
    "ImageJ": lambda: tiff((FIRST, {"metadata": {"axes": "CYX"}}), imagej=True),
    "OME": lambda: tiff((FIRST, {"metadata": {"axes": "CYX"}}), ome=True),
    "big-endian BigTIFF in tiles": lambda: tiff(
        (
            FIRST,
            GREY | {"planarconfig": "separate", "tile": (16, 16), "compression": "zstd", "predictor": True},
        ),
        bigtiff=True,
        byteorder=">",
    ),
    "overviews": lambda: with_overviews(subfiletype=1, metadata=None),
    "overviews that are not marked": with_overviews,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tiff_gives_all_its_bands_however_they_lie(layout):
    raster = read_raster(LAYOUTS[layout]())
    np.testing.assert_array_equal(raster.values, BANDS)
    assert choose_bands([raster.band_use()]) == "all"


@pytest.mark.parametrize(
    ("values", "axes"), [(FIRST, "ZYX"), (FIRST[:3], "ZYX"), (np.stack([FIRST, FIRST // 2], 1), "ZCYX")]
)
def test_pages_are_slices_where_a_volume_is_wanted(values, axes):
    expected = np.moveaxis(values, 1, -1) if "C" in axes else values[..., None]
    np.testing.assert_array_equal(
        read_raster(tiff((values, {"metadata": {"axes": axes}}), imagej=True), 3).values, expected
    )


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda values: imagecodecs.jpeg2k_encode(values, reversible=True),
        lambda values: b"P6 48 32 65535\n" + values.astype(">u2").tobytes(),
    ],
)
def test_colour_keeps_sixteen_bits_also_in_an_image_that_pillow_has_opened(encode):
    data = encode(colour := BANDS[..., :3].copy())
    for source in (data, Image.open(io.BytesIO(data))):
        np.testing.assert_array_equal(read_raster(source).values, colour)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pictures_are_turned_upright_as_pillow_turns_them(orientation):
    (exif := Image.Exif())[274] = orientation
    png = saved(Image.fromarray(BYTES[..., :3]), exif=exif)
    tagged = tiff((BYTES[..., :3], {"extratags": [(274, "H", 1, orientation, True)]}))
    for data in (png, tagged):
        np.testing.assert_array_equal(channels(data), ImageOps.exif_transpose(Image.open(io.BytesIO(png))))


PICTURES = {
    "a palette": lambda: saved(Image.fromarray(BYTES[..., :3]).quantize(9), "TIFF", compression="tiff_lzw"),
    "a transparent index": lambda: saved(Image.fromarray(BYTES[..., :3]).quantize(9), transparency=2),
    "a transparent grey": lambda: saved(Image.fromarray(BYTES[..., 0]), transparency=int(BYTES[0, 0, 0])),
    "alpha": lambda: saved(Image.fromarray(BYTES[..., :4]), "TIFF"),
    "premultiplied alpha": lambda: tiff((np.sort(BYTES[..., :4]), {"extrasamples": [1]})),
    "0 as white": lambda: tiff((BYTES[..., 0], {"photometric": "miniswhite"})),
    "one bit": lambda: tiff((BYTES[..., 0] > 99, {})),
    "CMYK": lambda: saved(Image.fromarray(BYTES[..., :3]).convert("CMYK"), "TIFF"),
    "JPEG in a TIFF": lambda: tiff((BYTES[..., :3] * 0 + np.uint8([200, 90, 30]), {"compression": "jpeg"})),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_a_picture_has_the_colours_that_pillow_shows_on_white(kind):
    image = Image.open(io.BytesIO(data := PICTURES[kind]())).convert("RGBA")
    shown = np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]
    np.testing.assert_array_equal(np.broadcast_to(channels(data, "colour"), shown.shape), shown)


def test_alpha_is_transparency_only_if_it_cuts_out():
    def chosen(*alphas):
        pictures = (Image.fromarray(np.dstack([BYTES[..., :3], *alpha])) for alpha in alphas)
        return choose_bands([read_raster(picture).band_use() for picture in pictures])

    cut_out = np.clip(60 * np.indices((32, 48))[1] - 600, 0, 255).astype(np.uint8)
    assert chosen([cut_out], [np.full_like(cut_out, 255)]) == "colour"
    assert chosen([cut_out], [BYTES[..., 3]]) == chosen([BYTES[..., 3] * (cut_out == 0)]) == "all"
    assert chosen([BYTES[..., 3]], [], []) == "colour"  # one odd picture among photographs


def test_further_bands_are_left_out_only_on_request():
    data = LAYOUTS["plain pages"]()
    with pytest.raises(UsageError, match=r"5 bands or pages.*task\.bands=visible"):
        channels(data, "colour")
    np.testing.assert_array_equal(channels(data, "visible"), BANDS[..., :1])


def test_gdals_mask_marks_cells_without_data():
    valid, plain = BANDS[..., 0] > 500, {"metadata": None}
    data = tiff((BYTES[..., :3], plain), (valid, plain | {"subfiletype": 4, "photometric": "mask"}))
    np.testing.assert_array_equal(
        channels(data, "colour"), np.where(valid[..., None], BYTES[..., :3], np.nan)
    )
