import numpy as np
import pytest

import hybrid
from hybrid.options import Options
from tests.runtime.support import assert_close, floats, parse

IMAGE = {"input_shape": "x:1,3,-1,-1", "input_format": "NCHW"}
WEIGHTS = floats(96, 96)


def doubling(**shapes):
    b = hybrid.GraphBuilder()
    return b.build({f"{name} out": b.input(name, np.float32, shape) * 2 for name, shape in shapes.items()})


def layer():
    return parse("g (float[n, 96] x) => (float[n, 96] y) { y = Gemm<transB=1>(x, w) }", w=WEIGHTS)


def types(network):
    return [str(spec) for spec in network.model.inputs.values()]


@pytest.mark.parametrize(
    "given", ["Data:1,2", " Data : 1, 2 ;", {"Data": [1, 2]}, {"Data": np.array([1, 2])}]
)
@pytest.mark.parametrize("declared", [["a", "b"], [7, 7, 7], None])
def test_input_shape_replaces_the_declared_shape(given, declared):
    network = hybrid.load(doubling(Data=declared), input_shape=given)
    assert types(network) == ["Data: float32[1, 2]"]
    assert network.model.partitions[0].kind == "static"
    assert network.run_sync({"Data": [[1, 2]]})["Data out"].tolist() == [[2, 4]]


def test_input_shape_splits_at_the_last_colon():
    network = hybrid.load(doubling(**{"x:0": ["n"], "y": ["m"]}), input_shape="x:0:3;y:4")
    assert types(network) == ["x:0: float32[3]", "y: float32[4]"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("x:", "'' in the shape of 'x' is not an integer"),
        ("x:1.5", "'1.5' in the shape of 'x' is not an integer. Valid forms"),
        ("x:0", "0 in the shape of 'x' is not a possible size"),
        ("x:-2", "not a possible size"),
        ("x:-1", "needs gears"),
        ("1,2", "lacks a name"),
        ("x:1;x:2", "given twice"),
        ("xx:1", "did you mean 'x'"),
        ({"x": [True]}, "not an integer"),
        (3, "no string or dict"),
    ],
)
def test_a_bad_input_shape_is_refused(given, message):
    with pytest.raises(hybrid.OptionError, match=message):
        hybrid.load(doubling(x=["n"]), input_shape=given)


def test_positional_ranges_follow_the_order_of_the_inputs_and_skip_weights():
    model = parse(
        "g (float[a,b,c] z, float[1] w, float[d,e,f] x, float[g,h,i] y) => (float[] p, float[] q, float[] r)"
        "{ p = Neg(y) q = Mul(x, w) r = Neg(z) }",
        w=floats(1),
    )
    inputs = hybrid.load(model, input_shape_range="[1, 2~3, -1],[4~5, 3~5, 10],[1, 2~4, -1]").model.inputs
    assert [str(inputs[name].ranges[1]) for name in "zxy"] == ["2~3", "3~5", "2~4"]


@pytest.mark.parametrize("executor", ["native", "host"])
@pytest.mark.parametrize("gears", ["1,2,4", "1, 2, 4,", [1, 2, 4]])
def test_batch_gears_run_the_listed_sizes_and_no_others(gears, executor):
    network = hybrid.load(layer(), input_shape="x:-1,96", dynamic_batch_size=gears, executor=executor)
    for rows in (4, 1, 2):
        assert_close(network.run_sync({"x": floats(rows, 96)})["y"], floats(rows, 96) @ WEIGHTS.T)
    for rows in (0, 3, 5):
        with pytest.raises(hybrid.ShapeRangeError, match=r"gears for its axes \[0\] are \[1\], \[2\], \[4\]"):
            network.run_sync({"x": floats(rows, 96)})
    assert network.stats().compiles == 1


def test_each_gear_has_literal_sizes_and_all_share_the_weights():
    builder = hybrid.HybridModelBuilder(
        hybrid.read_graph(layer()), input_shape="x:-1,96", dynamic_batch_size="8,16,24"
    )
    (case,) = (node for node in builder.lower().nodes if node.subgraphs)
    products = [node for branch in case.subgraphs for node in branch.nodes if node.op == "matmul"]
    assert [node.outputs[0].type.shape for node in products] == [(8, 96), (16, 96), (24, 96)]
    (task,) = builder.build().tasks
    assert sum(data.nbytes for data in task.work.program.constants.values()) < 2 * WEIGHTS.nbytes


def test_gears_of_few_rows_are_right_with_the_weights_of_a_taller_one():
    geared = hybrid.load(layer(), input_shape="x:-1,96", dynamic_batch_size="1,3,8,40")
    plain = hybrid.load(layer(), executor="host")
    for rows in 1, 3, 8, 40:
        feeds = {"x": floats(rows, 96)}
        assert_close(*(list(network.run_sync(feeds).values()) for network in (geared, plain)))


def test_gears_keep_inner_sizes_literal_and_name_those_of_outputs():
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.op.Softmax(b.input("x", np.float32, ["n", 4])))
    network = hybrid.load(graph, input_shape="x:-1,4", dynamic_batch_size="2,3")
    assert str(network.model.outputs["y"]) == "float32[batch, 4]"
    assert not any(
        "batch" in kernel and "Softmax" in kernel for kernel in network.model.tasks[0].work.kernels
    )
    assert network.run_sync({"x": np.ones((3, 4), np.float32)})["y"].tolist() == [[0.25] * 4] * 3


async def test_gears_keep_defaults_variables_and_chosen_outputs():
    b = hybrid.GraphBuilder()
    x, other = b.input("x", np.float32, ["n"]), b.input("other", np.float32, ["n"])
    total = b.variable("total", np.float32(0), [])
    total.assign(total.value + x.sum() * b.input("scale", np.float32, [], default=np.float32(1)))
    graph = b.build(sum=total.value, unused=-other)
    network = hybrid.load(graph, input_shape="x:-1;other:-1", dynamic_batch_size="1,3", outputs=["sum"])
    assert (await network.run({"x": [1, 2, 3]}))["sum"] == 6
    assert (await network.run({"x": [1], "scale": 10}))["sum"] == 16


def test_a_gear_that_cannot_run_fails_the_build():
    b = hybrid.GraphBuilder()
    graph = b.build(y=b.input("x", np.float32, ["n"]) + floats(4))
    with pytest.raises(hybrid.ModelError, match=r"cannot run in gear \[3\]"):
        hybrid.load(graph, input_shape="x:-1", dynamic_batch_size="4,3")


@pytest.mark.parametrize(("layout", "shape"), [("NCHW", "1,3,-1,-1"), ("NHWC", "1,-1,-1,3")])
def test_image_gears_pair_a_height_with_a_width(layout, shape):
    network = hybrid.load(
        doubling(x=None), input_shape=f"x:{shape}", input_format=layout, dynamic_image_size="4,6;6,8;"
    )

    def picture(height, width):
        return floats(*({"N": 1, "C": 3, "H": height, "W": width}[axis] for axis in layout))

    for size in ((4, 6), (6, 8)):
        assert_close(network.run_sync({"x": picture(*size)})["x out"], 2 * picture(*size))
    for size in ((6, 4), (4, 8)):
        with pytest.raises(hybrid.ShapeRangeError, match="gears"):
            network.run_sync({"x": picture(*size)})


def test_dimension_gears_fill_each_open_axis_in_the_order_of_input_shape():
    network = hybrid.load(doubling(b=None, a=None), input_shape="a:1,-1;b:-1,8", dynamic_dims="16,2;32,4")
    outputs = network.run_sync({"a": floats(1, 32), "b": floats(4, 8)})
    assert_close(outputs["a out"], 2 * floats(1, 32))
    assert_close(outputs["b out"], 2 * floats(4, 8))
    with pytest.raises(hybrid.InputError, match="gears"):
        network.run_sync({"a": floats(1, 32), "b": floats(2, 8)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_batch_size": "1,2"}, "needs input_shape"),
        ({"input_shape": "x:-1", "dynamic_batch_size": "1,2", "dynamic_dims": "1;2"}, "mutually exclusive"),
        ({"input_shape": "x:-1", "dynamic_batch_size": "1,2", "input_shape_range": "[1~2]"}, "exclusive"),
        ({"input_shape": "x:-1", "dynamic_batch_size": "2,2"}, "gear 2 repeats"),
        ({"input_shape": "x:-1", "dynamic_batch_size": "0,2"}, "0 in gear 1"),
        ({"input_shape": "x:-1", "dynamic_batch_size": "1;2"}, "not an integer"),
        ({"input_shape": "x:-1", "dynamic_batch_size": range(1, 102)}, "2 to 100 gears, not 101"),
        ({"input_shape": "x:-1,2,3", "dynamic_batch_size": "11"}, "2 to 100 gears, not 1"),
        ({"input_shape": "data:1,3,244,244", "dynamic_batch_size": "1"}, "needs a -1"),
        ({"input_shape": "x:3,-1", "dynamic_batch_size": "1,2"}, "first axis and no other"),
        ({**IMAGE, "dynamic_image_size": "@64,64;128,128;"}, "'@64' in gear 1 is not an integer"),
        ({**IMAGE, "dynamic_image_size": "64;128"}, "must give height, width"),
        ({**IMAGE, "input_format": "", "dynamic_image_size": "4,5;5,6"}, "needs input_format"),
        ({**IMAGE, "input_shape": "x:4,-1,-1,5", "dynamic_image_size": "4,5;5,6"}, "width of NCHW"),
        ({**IMAGE, "input_shape": "x:1,3,-1,-1,2", "dynamic_image_size": "4,5;5,6"}, "4 axes"),
        ({"input_shape": "a:1,-1;b:-1,8", "dynamic_dims": "16;32"}, r"must give a\[1\], b\[0\]"),
        ({"input_shape": "a:-1,-1", "dynamic_dims": "1,2; 3,4"}, "space at position 4"),
        ({"input_shape": "a:-1,1,1,1,1", "dynamic_dims": "1;2"}, "1 to 4 axes"),
        ({**IMAGE, "dynamic_dims": "1,2;3,4"}, "needs input_format 'ND'"),
        ({"input_shape": "a:-1", "dynamic_dims": "1;2", "insert_op_conf": "a.cfg"}, "mutually exclusive"),
    ],
)
def test_gears_that_do_not_suit_are_refused(options, message):
    with pytest.raises(hybrid.OptionError, match=message):
        Options.parse(options)


def test_input_format_names_the_axes_for_ranges():
    graph = doubling(x=["a", "b", "c", "d"], other=["e"])
    network = hybrid.load(graph, input_format="NHWC", input_shape_range={"C": 3, "H": (8, 16)})
    assert types(network) == ["x: float32[a, b=8~16, c, 3]", "other: float32[e]"]
    assert hybrid.load(graph, input_format="").model.options.input_format == "ND"
    with pytest.raises(hybrid.OptionError, match="no input has the 5 axes of NCDHW"):
        hybrid.load(graph, input_format="NCDHW")
