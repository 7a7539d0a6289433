"""The samples of every operator, in the forms that the checks of safety need."""

from copy import deepcopy

from onnx import TensorProto

from graph.registry import operators
from tests.tools.operator_samples import samples

NODE = "suspect"


def operator_cases():
    """Each sample by name. Its node is called `NODE`."""
    for sample in samples():
        sample.model.graph.node[0].name = NODE
        if sample.operator in operators():
            yield sample.model.graph.name, sample


def with_open_sizes(model):
    """Every axis of an input takes any size, but for vectors of one element or of int64, which give forms."""
    model = deepcopy(model)
    for value in model.graph.input:
        tensor = value.type.tensor_type
        sizes = [dim.dim_value for dim in tensor.shape.dim]
        if len(sizes) != 1 or (sizes != [1] and tensor.elem_type != TensorProto.INT64):
            for axis, dim in enumerate(tensor.shape.dim):
                dim.dim_param = f"{value.name}_{axis}"
    return model
