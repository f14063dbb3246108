"""Convolutions and pooling against loops over output pixels."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import probkit as pk
from probkit import nn
from probkit.compiler.passes.simplify import simplify


def slide(x, window, strides, padding, reduce, dilation=1):
    """`reduce(pixels, rows, columns)` for the part of each window that lies inside the image."""
    places = []
    for n, k, s in zip(x.shape[1:3], window, strides):
        span = (k - 1) * dilation + 1
        if padding == "SAME":
            count = math.ceil(n / s)
            before = max((count - 1) * s + span - n, 0) // 2
        else:
            before = 0 if padding == "VALID" else padding
            count = (n + 2 * before - span) // s + 1
        spots = [i * s - before + dilation * np.arange(k) for i in range(count)]
        places.append([(p[(p >= 0) & (p < n)], (p >= 0) & (p < n)) for p in spots])
    out = [[reduce(x[:, i][:, :, j], a, b) for j, b in places[1]] for i, a in places[0]]
    return np.moveaxis(np.array(out), 2, 0)


def in_layout(function, data_format):
    """`function` of images in `data_format`, as a function of NHWC ones."""
    if data_format == "NHWC":
        return function
    return lambda x, *rest: pk.moveaxis(function(pk.moveaxis(x, 3, 1), *rest), 1, 3)


GEOMETRIES = [
    ((3, 3), (1, 1), "SAME", "NHWC", 1),
    ((2, 4), (1, 1), "SAME", "NCHW", 1),
    ((3, 2), (2, 3), "SAME", "NHWC", 1),
    ((3, 2), (2, 1), "VALID", "NCHW", 1),
    ((1, 1), (3, 2), "SAME", "NHWC", 1),
    ((2, 3), (1, 2), "SAME", "NHWC", 2),
    ((3, 3), (2, 2), 1, "NCHW", 1),
]


@pytest.mark.parametrize(("window", "strides", "padding", "layout", "dilation"), GEOMETRIES)
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution(depthwise, window, strides, padding, layout, dilation, agrees, rng, maybe_jit):
    def oracle(x, w):
        formula = "nijc,ijcm->ncm" if depthwise else "nijc,ijcm->nm"
        reduce = lambda pixels, a, b: np.einsum(formula, pixels, w[a][:, b]).reshape(len(x), -1)
        return slide(x, window, strides, padding, reduce, dilation)

    convolve = nn.depthwise_conv2d if depthwise else nn.conv2d
    ours = in_layout(
        lambda x, w: convolve(x, w, strides, padding, layout, dilation=dilation), layout
    )
    x, w = rng.normal(size=(2, 6, 7, 3)), rng.normal(size=(*window, 3, 2))
    agrees(ours, oracle, x, w, wrap=maybe_jit)


def test_convolution_is_scipys_correlation(rng):
    x, w = rng.normal(size=(8, 9)), rng.normal(size=(3, 5))
    ours = nn.conv2d(x[None, ..., None], w[..., None, None], padding="same")
    assert_allclose(ours[0, ..., 0], signal.correlate2d(x, w, "same"), atol=1e-13)


@pytest.mark.parametrize(
    ("window", "strides", "padding", "layout"),
    [((2, 2), (2, 2), "VALID", "NHWC"), *[GEOMETRIES[i][:4] for i in (1, 2, 6)]],
)
@pytest.mark.parametrize(("pool", "reduce"), [(nn.max_pool, np.max), (nn.avg_pool, np.mean)])
def test_pooling(pool, reduce, window, strides, padding, layout, agrees, rng, maybe_jit):
    oracle = lambda x: slide(x, window, strides, padding, lambda p, *_: reduce(p, axis=(1, 2)))
    ours = in_layout(lambda x: pool(x, window, strides, padding, layout), layout)
    agrees(ours, oracle, rng.normal(size=(2, 6, 7, 3)) - 5, wrap=maybe_jit)


def test_max_pool_ties_nan_and_integers(maybe_jit):
    gradient = maybe_jit(pk.grad(lambda x: nn.max_pool(x).sum()))(np.ones((1, 2, 2, 1)))
    assert_array_equal(gradient.ravel(), [1, 0, 0, 0])
    assert np.isnan(maybe_jit(nn.max_pool)(np.reshape([1, np.nan, 3, 2], (1, 2, 2, 1))).item())
    assert nn.max_pool(np.full((1, 1, 1, 1), -3), 2, padding="SAME").item() == -3


def test_layers_add_their_bias_to_the_channels(rng):
    x = rng.normal(size=(2, 3, 5, 5)).astype("f")
    for layer in (
        nn.Conv2D(3, 6, 3, data_format="NCHW", init="zeros"),
        nn.DepthwiseConv2D(3, 3, multiplier=2, data_format="NCHW", init="zeros"),
    ):
        layer.bias.assign(np.arange(6.0))
        assert layer(x).dtype == pk.float32
        assert_array_equal(layer(x), np.broadcast_to(np.arange(6)[:, None, None], (2, 6, 5, 5)))


def test_vmap_and_empty_batches(rng):
    x, w = rng.normal(size=(3, 2, 5, 5, 2)), rng.normal(size=(3, 2, 2, 2, 4))
    each = pk.grad(lambda x, w: nn.l2_loss(nn.max_pool(nn.conv2d(x, w))))
    assert_allclose(pk.vmap(each)(x, w), [each(*pair) for pair in zip(x, w)])
    assert nn.max_pool(nn.conv2d(x[0, :0], w[0])).shape == (0, 2, 2, 4)


def test_bad_input():
    x, w = np.ones((1, 4, 4, 2)), np.ones((3, 3, 2, 1))
    for call, message in [
        (lambda: nn.conv2d(x, w, data_format="NCHW"), "4 channels"),
        (lambda: nn.conv2d(x, w, data_format="HWC"), "data_format"),
        (lambda: nn.conv2d(x, w, padding="FULL"), "padding"),
        (lambda: nn.conv2d(x, w, padding=-1), "padding"),
        (lambda: nn.conv2d(x, w, strides=0), "strides"),
        (lambda: nn.max_pool(x[..., 0]), "images"),
        (lambda: nn.conv2d(x[:, :2], w, padding="VALID"), "does not fit"),
        (lambda: nn.max_pool(x, 2, padding=2), "no pixel"),
        (lambda: nn.Conv2D(2, 1, 3, padding="full"), "padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": "VALID", "dilation": (2, 1)},
        {"padding": ((2, 0), (0, 1))},
        {"padding": 3},
        {"strides": (2, 3), "dilation": (1, 2)},
    ],
)
def test_windows_read_in_place_agree_with_patches(options, layout, rng):
    x, w = rng.normal(size=(2, 2, 8, 7, 8)), rng.normal(size=(3, 2, 8, 19))
    options = options | {"data_format": layout}

    def copied(x, w):
        out = pk.einsum("...ijc,ijco->...o", nn.extract_patches(x, (3, 2), **options), w)
        return out if layout == "NHWC" else pk.moveaxis(out, -1, -3)

    def derivatives(f):
        first = pk.value_and_grad(lambda x, w: pk.sum(pk.sin(f(x, w))), (0, 1))
        second = pk.grad(lambda x, w: sum(pk.sum(g**2) for g in first(x, w)[1]), (0, 1))
        return lambda x, w: [first(x, w)[0], *first(x, w)[1], *second(x, w)]

    found = pk.jit(derivatives(lambda x, w: nn.conv2d(x, w, **options)))(x, w)
    for ours, theirs in zip(found, derivatives(copied)(x, w), strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-8)


def test_a_convolution_that_threads_share(rng):
    x, w = (rng.normal(size=s).astype("float32") for s in [(19, 21, 19, 33), (3, 3, 33, 17)])
    both = pk.value_and_grad(lambda x, w: pk.sum(pk.sin(nn.conv2d(x, w) / 20)), (0, 1))
    for ours, theirs in zip(pk.jit(both)(x, w)[1], both(x.astype(float), w.astype(float))[1]):
        assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_a_compiled_convolution_copies_no_patches():
    gradient = pk.jit(pk.grad(lambda x, w: nn.l2_loss(nn.conv2d(x, w)), (0, 1)))
    graph = simplify(gradient.trace(np.ones((2, 30, 30, 8)), np.ones((5, 5, 8, 8))).staged.graph)
    assert max(y.size for node in graph.nodes for y in node.outputs) == 2 * 34 * 34 * 8


def test_a_masked_image_does_not_spoil_the_filters_gradient(rng, maybe_jit):
    x, w = rng.normal(size=(3, 5, 5, 8)), rng.normal(size=(3, 3, 8, 2))
    x[2, 1, 1, 4] = np.nan
    gradient = maybe_jit(pk.grad(lambda w, x: pk.sum(nn.conv2d(x, w)[:2] ** 2)))
    assert_allclose(gradient(w, x), gradient(w, x[:2]))
