"""Conformance cases for the primitives behind convolutions."""

import numpy as np

import probkit as pk
from probkit import nn
from tests.core.conformance import Case

RNG = np.random.default_rng(0)
IMAGES, PATCHES = RNG.normal(size=(2, 4, 5, 2)), RNG.normal(size=(2, 4, 3, 2, 3, 2))


def patches(x):
    return nn.extract_patches(x, (2, 3), strides=(1, 2))


def numpy_patches(x):
    padded = np.pad(x, [(0, 0), (0, 1), (1, 1), (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), axis=(1, 2))
    return np.moveaxis(views[:, :, ::2], 3, -1)


def overlap(p):
    return pk.vjp(patches, pk.zeros(IMAGES.shape, dtype=p.dtype, device=p.device))[1](p)[0]


def numpy_overlap(p):
    sources = numpy_patches(np.arange(1, IMAGES.size + 1).reshape(IMAGES.shape))
    return np.bincount(sources.ravel(), p.ravel())[1:].reshape(IMAGES.shape).astype(p.dtype)


def numpy_slide(x, filters):
    views = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 1), (1, 1), (0, 0)]), (2, 3), (1, 2)
    )
    return np.einsum("nhwcij,ijco->nhwo", views, filters)


def weigh_windows(x, weights):
    convolve = lambda filters: nn.conv2d(x, filters, strides=(1, 2))
    filters = pk.zeros((2, 3, 2, 3), dtype=x.dtype, device=x.device)
    return pk.vjp(convolve, filters)[1](weights)[0]


CASES = [
    Case(
        "slide",
        nn.conv2d,
        (RNG.normal(size=(2, 2, 3, 8)), RNG.normal(size=(2, 3, 8, 2))),
        numpy_slide,
    ),
    Case(
        "weigh_windows",
        weigh_windows,
        (IMAGES, RNG.normal(size=(2, 4, 3, 3))),
        lambda x, weights: np.einsum("nhwijc,nhwo->ijco", numpy_patches(x), weights),
    ),
    Case("patches", patches, (IMAGES,), numpy_patches),
    Case("overlap_patches", overlap, (PATCHES,), numpy_overlap),
]
