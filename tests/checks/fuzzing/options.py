"""Damaged option strings, option values and option files. A model is built with each that is accepted."""

import copy
import json
from functools import cache

import numpy as np

import hybrid
from hybrid.options import DEFINITIONS
from hybrid.options.pictures import DEFAULTS
from tests.checks.fuzzing import mutations
from tests.runtime.support import parse

CROP = {"crop": True, "load_start_pos_h": 1, "crop_size_h": 6, "crop_size_w": 8, "src_image_size_w": 10}
PICTURE = {"aipp_mode": "static", "input_format": "YUV420SP_U8", "mean_chn_0": 128, "var_reci_chn_1": 0.5}
PICTURE |= CROP | {"csc_switch": True, "matrix_r0c0": 256, "padding": True, "top_padding_size": 2}
MIXLIST = {"white-list": {"to-add": ["Relu"], "to-remove": ["Conv"]}, "black-list": {"to-add": ["Add"]}}
SAVED = [
    {"input_shape": "x:2,3,8,8;k:1"},
    {"input_shape": {"x": [-1, 3, 8, 8]}, "dynamic_batch_size": "1,2,4"},
    {"input_shape": "x:1,3,-1,-1", "dynamic_image_size": "8,8;4,6", "input_format": "NCHW"},
    {"input_shape": "x:-1,3,8,8;k:-1", "dynamic_dims": [[1, 1], [2, 8]]},
    {"input_shape_range": "x:[1~4, 3, -1, 8];k:[1]"},
    {"input_shape_range": "[1~4, 3, 8, 8],[1]"},
    {"input_shape_range": {"n": [1, 4], "x": [[1, 8], 3, "2~9", -1], "H": "1~9"}, "input_format": "NCHW"},
    {"outputs": ["r", "y"], "shape_outputs": ["r"], "output_type": "y:0:FP16"},
    {"output_type": {"y": "UINT8"}, "opt_level": 0, "buffer_optimize": "off_optimize"},
    {"precision_mode": "allow_mix_precision", "modify_mixlist": MIXLIST, "keep_dtype": ["OpType::Add", "r"]},
    {"op_select_implmode": "high_performance", "optypelist_for_implmode": "Log,Div"},
    {"insert_op_conf": [PICTURE]},
    {"insert_op_conf": {"aipp_mode": "dynamic", "max_src_image_size": 4096, "related_input_name": "x"}},
]
PUNCTUATION = [
    *mutations.WORDS,
    *",;:~[]{}-\"'#\n\t\\",
    "-1",
    "0",
    "1",
    "9" * 18,
    "9" * 30,
    "1e999",
    "nan",
    "k",
]


@cache
def model():
    text = "g (float[n, 3, h, w] x, float[m] k) => (float[n, 2, h, w] y) {c = Conv(x, f) r = Relu(c) y = Add(r, k)}"
    return hybrid.read_graph(parse(text, f=np.ones((2, 3, 1, 1), np.float32)))


def build(rng, options, show, folder):
    show(options)
    if rng.random() < 0.1:
        hybrid.save(model(), folder / "model.hybrid", **options)
    executor = "native" if rng.random() < 0.1 else "host"
    mutations.exercise(rng, model(), {"executor": executor} | options, {}, show)


@mutations.prepared_by(model)
def strings(rng, folder, show):
    options = copy.deepcopy(rng.choice(SAVED))
    texts = [(holder, key) for holder, key in mutations.places(options) if isinstance(holder[key], str)]
    if (choice := rng.random()) < 0.5:
        holder, key = rng.choice(texts)
        holder[key] = mutations.damaged(rng, holder[key], PUNCTUATION)
    elif choice < 0.75:
        mutations.damage_json(rng, options)
    elif choice < 0.85:
        options |= rng.choice(SAVED)
    else:
        odd = rng.choice(
            [b"x", np.ones(2), np.int64(2), np.array(1), range(3), {1: 2}, {"x": np.ones(4)}, 10**5000]
        )
        # A share of a model would wait for the other ranks.
        options[rng.choice(sorted(DEFINITIONS.keys() - {"shard"}))] = rng.choice(
            [odd, mutations.nonsense(rng)]
        )
    build(rng, options, show, folder)


def _aipp(rng):
    fields = dict(PICTURE)
    for name in rng.choices(sorted(DEFAULTS), k=rng.randrange(3)):
        fields[name] = rng.choice([1, mutations.integer(rng), rng.choice(mutations.FLOATS)])
    return "aipp_op {\n" + "".join(f"  {name}: {value}\n" for name, value in fields.items()) + "}\n"


@mutations.prepared_by(model)
def files(rng, folder, show):
    name, text, others = rng.choice(
        [
            *[("insert_op_conf", _aipp(rng), {})] * 3,
            ("modify_mixlist", json.dumps(MIXLIST, indent=1), {"precision_mode": "allow_mix_precision"}),
            ("keep_dtype", "OpType::Add\nr\n", {"precision_mode": "force_fp16"}),
            ("compress_weight_conf", "c;r", {}),
        ]
    )
    if rng.random() < 0.7:
        text = mutations.damaged(rng, text, PUNCTUATION)
    data = text.encode(errors="surrogatepass")
    show(data := mutations.damaged_bytes(rng, data) if rng.random() < 0.15 else data)
    (folder / "option").write_bytes(data)
    build(rng, {name: folder / "option", **others}, show, folder)
