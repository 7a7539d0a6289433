"""Damaged `.hybrid` files. Most get their checksums repaired, so that the decoder and the compiler see them."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import hybrid
from tests.checks.fuzzing import mutations, onnx_models, options
from tests.packed.packing import KEY, Parts
from tests.packed.samples import everything


@cache
def corpus():
    onnx_models.corpus()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.hybrid")

        def saved(source, **settings):
            hybrid.save(source, path, **settings)
            return path.read_bytes()

        return {
            "everything": saved(everything(), enable_compress_weight=True),
            "options": [saved(options.model(), **settings) for settings in options.SAVED],
            "encrypted": saved(options.model(), enable_compress_weight=True, key=KEY),
        }


@mutations.prepared_by(corpus)
def case(rng, folder, show):
    path, choice, values, settings = folder / "model.hybrid", rng.random(), {}, {}
    if choice < 0.05:
        path.write_bytes(corpus()["encrypted"])
        settings["key"] = KEY
    elif choice < 0.3:
        path.write_bytes(corpus()["everything"])
        settings["ops"] = {"python::negative": np.negative}
    elif choice < 0.5:
        path.write_bytes(rng.choice(corpus()["options"]))
    else:
        model, values = onnx_models.sample_of(rng)
        hybrid.save(model, path, enable_compress_weight=True)
    if "key" in settings or rng.random() < 0.05:
        path.write_bytes(mutations.damaged_bytes(rng, path.read_bytes()))
    else:
        parts = Parts(path)
        nodes = parts.model["graphs"][-1]["nodes"]
        roots = (
            [parts.model] * 4 + [nodes] * 3 + [parts.tables, parts.manifest["models"], parts.manifest, None]
        )
        for root in rng.choices(roots, k=rng.choice([1, 1, 2, 3])):
            if root is None:
                number = rng.randrange(len(parts.blocks))
                parts.blocks[number] = mutations.damaged_bytes(rng, parts.blocks[number])
            else:
                mutations.damage_json(rng, root)
        show((parts.manifest, parts.model, parts.tables))
        parts.write()
    if "key" not in settings and rng.random() < 0.2:
        with hybrid.PackedFile(path) as file:
            file.tasks()
            for weight in file.weights().values():
                file.tensor(weight)
    mutations.exercise(rng, path, settings, values, show)
