import numpy as np
import pytest
import torch
from scipy import fft, ndimage

import gradbound
from gradbound.errors import ModelError, SettingError
from gradbound.models import scattering
from gradbound.models.deskew import DESKEWED_STD, Deskew
from gradbound.models.scattering_net import Frequencies
from gradbound.models.scattering_transform import Scattering


def images(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def modulus(image, scale, angle):
    """|image ⋆ ψ| at every 2^scale-th pixel, in float64, from the Morlet wavelet's formula."""
    sigma, xi, theta = 0.8 * 2**scale, 0.75 * np.pi / 2**scale, angle * np.pi / 8
    y, x = np.mgrid[(slice(-3 * 2**scale, 3 * 2**scale + 1),) * 2]
    turned = (x + 1j * y) * np.exp(-1j * theta)
    gauss = np.exp(-(turned.real**2 + turned.imag**2 / 4) / (2 * sigma**2))
    wave = np.exp(1j * xi * turned.real)
    wavelet = gauss * (wave - np.average(wave, weights=gauss)) / gauss.sum()
    return np.abs(ndimage.convolve(image, wavelet, mode="nearest"))[:: 2**scale, :: 2**scale]


def local_mean(values, step, size, cells, cell):
    squares = [
        ((np.arange(0, side, step) + 0.5) / (side / cells) - index - 0.5) ** 2
        for side, index in zip(size, cell, strict=True)
    ]
    return np.average(values, weights=np.exp(-np.add.outer(*squares) / (2 * 0.4**2)))


def test_every_path_equals_scipys_convolutions():
    x, transform = images(2, 27, 32), Scattering((27, 32), scales=3, angles=8, cells=4, order=2)
    assert transform.paths == [(), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]
    for path, block in zip(transform.paths, transform(x), strict=True):
        assert block.shape == (2, *[8] * len(path), 4, 4)
        for angles in ((0, 4), (3, 6), (7, 1)):
            values, reached = x[1].double().numpy(), 0
            for scale, angle in zip(path, angles, strict=False):
                values, reached = modulus(values, scale - reached, angle), scale
            expected = [local_mean(values, 2**reached, (27, 32), 4, c) for c in np.ndindex(4, 4)]
            found = block[1][angles[: len(path)]].flatten()
            np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_a_grating_excites_the_wavelet_of_its_own_angle_and_scale():
    rows, columns = np.mgrid[:32, :32]
    for scale, angle in ((0, 2), (1, 5)):
        along = columns * np.cos(angle * np.pi / 8) + rows * np.sin(angle * np.pi / 8)
        grating = torch.tensor(np.cos(0.75 * np.pi / 2**scale * along)).float()
        first = torch.cat(Scattering((32, 32), 2, 8, 1, order=1)(grating[None])[1:]).flatten()
        assert divmod(int(first.argmax()), 8) == (scale, angle)


def test_the_frequencies_equal_scipys_transforms():
    block, low = images(1, 8, 8, 5, 5), Frequencies(2, cells=5, bands=3, harmonics=2, mirror=False)
    roots = block[0].double().sqrt().numpy()
    relative = np.stack([np.roll(roots[first], -first, 0) for first in range(8)])
    spectrum = fft.fft2(fft.dctn(relative, axes=(2, 3), norm="ortho"), axes=(0, 1), norm="ortho")
    harmonics = [-2, -1, 0, 1, 2]
    energy = np.square(np.abs(spectrum[np.ix_(harmonics, harmonics)])).sum((0, 1))
    ring = np.hypot(*np.mgrid[:5, :5]).round()
    found = [part.square().sum() for part in low(block).split(low.sizes, 1)]
    np.testing.assert_allclose(found, [energy[ring == band].sum() for band in range(3)], rtol=1e-4)


@pytest.mark.parametrize("mirror", [True, False])
def test_only_with_mirror_does_a_mirror_image_have_the_same_features(mirror):
    # With an odd side, the pixels that are sampled lie symmetrically too.
    features, x = scattering((3, 17, 17), 2, mirror=mirror).features, images(2, 3, 17, 17)
    assert torch.allclose(features(x), features(x.flip(3)), atol=1e-5) == mirror


def test_deskewing_leaves_a_figure_centred_upright_and_of_a_fixed_height():
    v, u = (np.mgrid[:64, :64] + 0.5) / 64 - 0.5
    slanted = (abs(v - 0.1) < 0.2) & (abs(u + 0.1 - 0.5 * v) < 0.05)
    mass = Deskew()(torch.tensor(slanted).float()[None, None]).numpy().ravel()
    points = np.stack([v.ravel(), u.ravel()])
    covariance = np.cov(points, aweights=mass, ddof=0)
    assert np.average(points, 1, mass) == pytest.approx([0, 0], abs=0.005)
    assert covariance[0, 1] == pytest.approx(0, abs=1e-3)
    assert covariance[0, 0] ** 0.5 == pytest.approx(DESKEWED_STD, rel=0.03)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 12, 20), (2, 3, 1)])
def test_an_example_is_scored_alone_and_a_blank_one_stays_finite(shape):
    model, x = scattering(shape, 4, deskew=True), images(3, *shape)
    x[0] = 0
    logits = model(x.requires_grad_())
    torch.testing.assert_close(logits, torch.cat([model(one) for one in x.split(1)]))
    assert torch.autograd.grad(logits.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "bad", [{"scales": 0}, {"cells": 2.5}, {"bands": 8}, {"harmonics": 4}, {"mirror": "no"}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(SettingError, match=f"model.{next(iter(bad))}="):
        scattering((1, 28, 28), 10, **bad)


def test_flat_inputs_are_refused():
    with pytest.raises(ModelError, match="needs images"):
        scattering((20,), 10)


def test_coin_flips_get_no_bound_under_a_half_where_stripes_get_one():
    x, y = images(600, 1, 8, 8), torch.arange(600) % 2
    striped = x + y.view(-1, 1, 1, 1) * (torch.arange(8) % 4 < 2) * 2
    model = scattering((1, 8, 8), 2, cells=2, bands=1)
    settings = {"independent": "features", "deterministic": True, "centre": "zero", "epochs": 40}
    noise, signal = (
        gradbound.certify(model, (inputs, y), learning_rate=0.2, **settings)
        for inputs in (x, striped)
    )
    assert signal.risk_bound < 0.4 < 0.5 < noise.risk_bound
