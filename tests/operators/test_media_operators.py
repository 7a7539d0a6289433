"""Operators on images, signals and text, with symbolic sizes."""

import numpy as np
import pytest

import hybrid
from tests.operators.extensions import check_microsoft, run
from tests.operators.oracle import Input, check, ints, normal, one_node


def strings(values):
    return Input(np.array(values, object))


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(mode, padding, corners):
    grid = Input(normal(2, 4, 3, 2) * 1.5, dynamic=(0, 1, 2))
    check(
        "GridSample", Input(normal(2, 3, 5, 6)), grid, mode=mode, padding_mode=padding, align_corners=corners
    )


def test_grid_sample_far_outside_the_image():
    grid = np.float32([1e30, 0, 0, -1e30]).reshape(1, 1, 2, 2)
    check(
        "GridSample",
        Input(normal(1, 1, 3, 3) * np.inf),
        Input(grid),
        want=[np.zeros((1, 1, 1, 2), np.float32)],
    )


@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(corners):
    check("AffineGrid", Input(normal(2, 2, 3)), Input(ints(2, 1, 4, 5), ()), align_corners=corners)


def test_deform_conv():
    operands = Input(normal(2, 4, 6, 5)), normal(6, 2, 2, 3), Input(normal(2, 24, 3, 3)), normal(6)
    geometry = {"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    check("DeformConv", *operands, Input(normal(2, 12, 3, 3)), **geometry)


def test_col2im():
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    check("Col2Im", Input(normal(2, 12, 9)), Input(ints(6, 5), ()), ints(2, 3), **geometry)


BOXES = np.float32([[0, 1, 9, 7], [2.5, 3.2, 4.1, 3.6], [-4, -3, 5, 30], [3, 3, 3, 3]])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, samples, transformation):
    settings = {"mode": mode, "sampling_ratio": samples, "coordinate_transformation_mode": transformation}
    operands = Input(normal(2, 3, 6, 7)), Input(BOXES), Input(ints(1, 0, 1, 0))
    check("RoiAlign", *operands, output_height=2, output_width=3, spatial_scale=0.7, **settings)


def test_max_roi_pool():
    rois = np.hstack([np.float32([[1], [0], [1], [0]]), BOXES])
    check("MaxRoiPool", Input(normal(2, 3, 6, 7)), Input(rois), pooled_shape=[2, 3], spatial_scale=0.7)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("floor", [-1, 0.5, 9])
def test_non_max_suppression(centred, floor):
    operands = Input(abs(normal(2, 40, 4))), Input(normal(2, 3, 40)), ints(12), np.float32([0.2])
    check("NonMaxSuppression", *operands, np.float32([floor]), center_point_box=centred)


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unique(axis, order):
    check("Unique", Input(ints(2, 1, 2, 0, 5, 0, 2, 1, 2).reshape(3, 3)), axis=axis, sorted=order, outputs=4)
    check("Unique", strings([["b", "a", "b"], ["b", "a", "b"]]), axis=axis, sorted=order, outputs=4)


@pytest.mark.parametrize("dynamic", [(0,), (0, 1)], ids=["matrix", "fft"])
@pytest.mark.parametrize("length", [None, np.int64(4), np.int64(9)])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)]
)
def test_dft(dynamic, length, parts, inverse, onesided):
    x = normal(2, 6, 3, parts)
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    y = transform(x.view(np.complex64)[..., 0] if parts == 2 else x[..., 0], length, 1)
    want = np.ascontiguousarray(y[..., None]).view(np.float32)
    check("DFT", Input(x, dynamic), length, np.int64(1), inverse=inverse, onesided=onesided, want=[want])


@pytest.mark.parametrize("step", [np.int64(3), Input(3)], ids=["convolution", "fft"])
@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(step, onesided):
    check("STFT", Input(normal(2, 30, 1), (0, 1)), step, normal(8), onesided=onesided)


def test_windows_and_mel_filters():
    for op in "HannWindow", "HammingWindow", "BlackmanWindow":
        check(op, Input(7), periodic=0)
    check("MelWeightMatrix", *map(np.int64, (20, 256, 16000)), np.float32(20), np.float32(7600))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf(mode):
    grams = {"pool_strings": list("abacbbaba"), "ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 3, 1, 2]}
    settings = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 1, "weights": [1.0, 2, 3, 4, 5]}
    check("TfIdfVectorizer", strings([list("abacbab"), list("aabbaac")]), mode=mode, **grams, **settings)


@pytest.mark.parametrize("rule", [{"tokenexp": r"\w+"}, {"separators": [" ", "[,.]"]}])
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(rule, mark):
    texts = strings(["one, a two.three", "four"])
    check_microsoft("Tokenizer", texts, mark=mark, mincharnum=2, pad_value="#", **rule)


@pytest.mark.parametrize("rule", [{"tokenexp": "."}, {"separators": [""]}])
def test_a_tokenizer_of_characters_keeps_line_breaks(rule):
    check_microsoft("Tokenizer", strings(["a\né", "b"]), mark=0, mincharnum=1, pad_value="#", **rule)


@pytest.mark.parametrize("pattern", [r"\w+", r"(?i)É.*", r"\d+|é\w"])
def test_patterns_mean_what_they_do_in_re2(pattern):
    check("RegexFullMatch", strings(["ab", "éé", "éa", "12", "\u0661"]), pattern=pattern)


def test_bytes_that_are_no_image():
    with pytest.raises(hybrid.NodeError, match="no image"):
        run(*one_node("ImageDecoder", Input(np.arange(64, dtype=np.uint8))))
