"""One-node models outside the default domain, and other ways to run a model in one line."""

from onnx import helper

import hybrid
from tests.operators.oracle import assert_agrees, one_node


def in_domain(domain, op, *operands, version=1, **attributes):
    model, feeds = one_node(op, *operands, domain=domain, **attributes)
    model.opset_import.append(helper.make_opsetid(domain, version))
    return model, feeds


def check_microsoft(op, *operands, **attributes):
    assert_agrees(*in_domain("com.microsoft", op, *operands, **attributes))


def check_ml(op, *operands, **attributes):
    assert_agrees(*in_domain("ai.onnx.ml", op, *operands, version=3, **attributes))


def run(model, feeds, **options):
    with hybrid.load(model, **options) as network:
        return list(network.run_sync(feeds).values())
