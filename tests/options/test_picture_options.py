import numpy as np
import pytest

import hybrid
from hybrid.inspection import check
from tests.runtime.support import assert_close

STATIC = {"aipp_mode": "static", "input_format": "RGB888_U8"}
YUV_TO_RGB = np.array([[256, 0, 359], [256, -88, -183], [256, 454, 0]])
COLOURS = {
    "csc_switch": True,
    **{f"matrix_r{r}c{c}": YUV_TO_RGB[r, c] for r in range(3) for c in range(3)},
    "input_bias_1": 128,
    "input_bias_2": 128,
}
FILE = """\
# Pictures as OpenCV reads them
aipp_op {
    aipp_mode: static
    related_input_rank: 1
    input_format: RGB888_U8
    mean_chn_0: 128
    min_chn_0: 0
    var_reci_chn_0: 0.5
}
"""


def model(*shape):
    b = hybrid.GraphBuilder()
    return b.build(y=b.input("x", np.float32, shape))


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def planar(x):
    return x.transpose(0, 3, 1, 2).astype(np.float32)


def run(graph, picture, conf, **options):
    return hybrid.load(graph, insert_op_conf=conf, **options).run_sync({"x": picture})["y"]


def converted(x):
    return np.clip((x - np.array([0, 128, 128])) @ YUV_TO_RGB.T / 256, 0, 255)


@pytest.mark.parametrize("text", [FILE, "\ufeff" + FILE.replace("\n", " \r\n\r\n").replace(":", " : ")])
def test_a_file_normalises_the_input_that_it_selects(text, tmp_path):
    (path := tmp_path / "aipp.cfg").write_bytes(text.encode())
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.input("gain", np.float32, []) * b.input("x", np.float32, [1, 3, 2, 2]))
    network = hybrid.load(graph, insert_op_conf=path)
    assert str(network.model.inputs["x"]) == "x: uint8[1, 2, 2, 3]"
    assert network.model.plan.is_one_region
    y = network.run_sync({"gain": 1, "x": np.full((1, 2, 2, 3), 130, np.uint8)})["y"]
    assert y[0, :, 0, 0].tolist() == [1, 130, 130]


@pytest.mark.parametrize("executor", ["native", "host"])
def test_the_steps_are_swap_crop_colours_normalise_and_pad(executor):
    conf = (
        STATIC | COLOURS | {"rbuv_swap_switch": True, "mean_chn_1": 9, "min_chn_1": 1, "var_reci_chn_2": 0.25}
    )
    conf |= {"crop": True, "load_start_pos_h": 1, "load_start_pos_w": 2, "crop_size_h": 4, "crop_size_w": 5}
    conf |= {"padding": True, "top_padding_size": 1, "right_padding_size": 2, "padding_value": -1}
    for x in (pixels(2, 8, 9, 3), pixels(1, 5, 7, 3)):
        normal = (converted(x[:, 1:5, 2:7, ::-1]) - [0, 10, 0]) * [1, 1, 0.25]
        expected = np.pad(normal, [(0, 0), (1, 0), (0, 2), (0, 0)], constant_values=-1)
        assert_close(run(model("n", 3, 5, 7), x, conf, executor=executor), planar(expected))
    with pytest.raises(hybrid.InputError, match="leaves the picture"):
        run(model("n", 3, 5, 7), pixels(1, 4, 7, 3), conf, executor=executor)


@pytest.mark.parametrize("shape", [(1, 4, 6, 3), (1, "h", "w", 3)])
@pytest.mark.parametrize("swap", [False, True])
def test_semi_planar_yuv_becomes_rgb(shape, swap):
    x = pixels(1, 6, 6)
    chroma = x[:, 4:].reshape(1, 2, 3, 2).repeat(2, 1).repeat(2, 2)[..., :: -1 if swap else 1]
    conf = STATIC | COLOURS | {"input_format": "YUV420SP_U8", "rbuv_swap_switch": swap}
    expected = converted(np.concatenate([x[:, :4, :, None], chroma], 3))
    assert_close(run(model(*shape), x, conf, input_format="NHWC"), expected)


def test_grey_and_four_channel_pictures():
    grey, xrgb = pixels(1, 2, 3, 1), pixels(1, 2, 3, 4)
    assert_close(run(model(1, 1, 2, 3), grey, STATIC | {"input_format": "YUV400_U8"}), planar(grey))
    conf = STATIC | {"input_format": "XRGB8888_U8", "ax_swap_switch": True}
    assert_close(run(model(1, 3, 2, 3), xrgb, conf), planar(xrgb[..., 1:]))


def test_dynamic_mode_takes_its_settings_with_each_request():
    conf = {"aipp_mode": "dynamic", "max_src_image_size": 8 * 8 * 3, "mean_chn_0": 1}
    network = hybrid.load(model(1, 3, 4, 4), insert_op_conf=conf)
    small, large = pixels(1, 4, 4, 3), pixels(1, 8, 8, 3)
    assert_close(network.run_sync({"x": small})["y"], planar(small - np.array([1, 0, 0])))
    for top, mean in ((0, 5), (3, 7)):
        settings = {
            "crop": [top, 2, 4, 3],
            "padding": [0, 0, 1, 0],
            "mean": [mean] * 3,
            "channels": [2, 1, 0],
        }
        settings |= {"matrix": YUV_TO_RGB, "input_bias": [0, 128, 128]}
        y = network.run_sync({"x": large} | {f"x.{name}": value for name, value in settings.items()})["y"]
        inner = converted(large[:, top : top + 4, 2:5, ::-1]) - mean
        assert_close(y, planar(np.pad(inner, [(0, 0), (0, 0), (1, 0), (0, 0)])))
    with pytest.raises(hybrid.InputError, match="exceeds max_src_image_size"):
        network.run_sync({"x": pixels(1, 9, 8, 3), "x.crop": [0, 0, 4, 4]})
    with pytest.raises(hybrid.NodeError, match="leaves the picture"):
        network.run_sync({"x": large, "x.crop": [5, 0, 4, 4]})
    with pytest.raises(hybrid.NodeError, match=r"the model takes \[1, 4, 4\]"):
        network.run_sync({"x": large, "x.crop": [0, 0, 2, 8]})


def test_pictures_take_gears_and_can_be_checked():
    gears = {"input_shape": "x:1,3,-1,-1", "input_format": "NCHW", "dynamic_image_size": "2,4;4,6"}
    network = hybrid.load(model(1, 3, 9, 9), insert_op_conf=STATIC, **gears)
    assert_close(network.run_sync({"x": pixels(1, 4, 6, 3)})["y"], planar(pixels(1, 4, 6, 3)))
    assert check(network, {"x": pixels(1, 4, 6, 3)}).agrees
    with pytest.raises(hybrid.ShapeRangeError, match=r"axes \[1, 2\]"):
        network.run_sync({"x": pixels(1, 2, 6, 3)})


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"aipp_mode": "static"}, "needs input_format"),
        ({"aipp_mode": "dynamic"}, "needs max_src_image_size"),
        ({"input_format": "RGB888_U8"}, "needs an aipp_mode"),
        (STATIC | {"mean_chn0": 1}, "did you mean 'mean_chn_0'"),
        (STATIC | {"crop_size_h": 2}, "without 'crop: true'"),
        (STATIC | {"csc_switch": True}, "needs a matrix"),
        (STATIC | {"src_image_size_h": -1}, "must be an integer from 0"),
        (STATIC | {"related_input_rank": 1}, r"the inputs are \['x'\]"),
        (STATIC | {"input_format": "YUV400_U8"}, "has 3 channels"),
        ([STATIC, STATIC], "two aipp_op"),
        ([], "no aipp_op"),
    ],
)
def test_a_block_that_does_not_suit_is_refused(conf, message):
    with pytest.raises(hybrid.OptionError, match=message):
        hybrid.load(model(1, 3, 4, 4), insert_op_conf=conf)


def test_a_fault_in_a_file_is_reported_with_its_line(tmp_path):
    (path := tmp_path / "aipp.cfg").write_text(FILE.replace("RGB888_U8", "RGB"))
    with pytest.raises(hybrid.OptionError, match=r"aipp.cfg:5:.*RGB888_U8 or XRGB8888_U8"):
        hybrid.load(model(1, 3, 4, 4), insert_op_conf=path)
