"""Export Hugging Face models by both of PyTorch's exporters, and two scikit-learn pipelines.

Run it in an environment of its own:

    pip install torch==2.13.0 torchvision timm transformers onnxscript scikit-learn skl2onnx
    python tests/checks/export_models.py [name ...]

Each model becomes NAME.onnx in ~/.cache/hybrid-checks, beside requests NAME.K.npz of different shapes.
`check_models.py` reads them. What is there already is kept.
"""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf

FOLDER = Path.home() / ".cache" / "hybrid-checks"
RANDOM = np.random.default_rng(0)
TOKENS = {0: "batch", 1: "tokens"}
PICTURE = {0: "batch", 2: "height", 3: "width"}


class Export(NamedTuple):
    model: torch.nn.Module
    call: Callable[..., tuple]
    outputs: list[str]
    axes: list[dict[int, str]]
    # The first is traced. The exporters would take a size of 1 in it for a constant.
    requests: list[dict[str, np.ndarray]]


class Positional(torch.nn.Module):
    def __init__(self, export: Export) -> None:
        super().__init__()
        self.model, self.call = export.model, export.call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def tokens(*shape):
    return RANDOM.integers(1000, 20000, shape)


def sentences(batch, length):
    """Every row after the first is padded."""
    lengths = np.linspace(length, (length + 1) // 2, batch)[:, None]
    return {"input_ids": tokens(batch, length), "attention_mask": (np.arange(length) < lengths).astype(int)}


def pictures(*sizes):
    return [{"pixel_values": floats(batch, 3, height, width)} for batch, height, width in sizes]


def resnet50():
    return Export(
        hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        lambda model, pixels: (model(pixels).logits,),
        ["logits"],
        [PICTURE],
        pictures((2, 224, 256), (1, 224, 224), (4, 161, 193), (1, 64, 64)),
    )


def distilbert():
    return Export(
        hf.AutoModel.from_pretrained("distilbert/distilbert-base-uncased"),
        lambda model, ids, mask: (model(ids, attention_mask=mask).last_hidden_state,),
        ["hidden"],
        [TOKENS, TOKENS],
        [sentences(*size) for size in [(2, 16), (1, 9), (8, 128), (1, 1)]],
    )


def distilgpt2():
    return Export(
        hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        lambda model, ids, mask: (model(ids, attention_mask=mask, use_cache=False).logits,),
        ["logits"],
        [TOKENS, TOKENS],
        [sentences(*size) for size in [(2, 16), (1, 64), (3, 37), (1, 1)]],
    )


def distilgpt2_step():
    """With a cache of keys and values, which is empty for the prompt."""

    def call(model, ids, mask, *past):
        cache = hf.DynamicCache()
        for layer in range(6):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def request(batch, new, old):
        given = {"input_ids": tokens(batch, new), "attention_mask": np.ones((batch, old + new), int)}
        return given | {f"past_{k}": floats(batch, 12, old, 64) for k in range(12)}

    return Export(
        hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        call,
        ["logits", *(f"present_{k}" for k in range(12))],
        [TOKENS, {0: "batch", 1: "total"}, *[{0: "batch", 2: "past"}] * 12],
        [request(*size) for size in [(2, 3, 7), (1, 1, 100), (1, 20, 0), (4, 1, 1)]],
    )


def vit():
    return Export(
        hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"),
        lambda model, pixels: (model(pixels).logits,),
        ["logits"],
        [{0: "batch"}],
        pictures((2, 224, 224), (1, 224, 224), (3, 224, 224)),
    )


def dinov2():
    return Export(
        hf.AutoModel.from_pretrained("facebook/dinov2-small"),
        lambda model, pixels: (model(pixels).last_hidden_state,),
        ["hidden"],
        [PICTURE],
        pictures((2, 112, 154), (1, 224, 224), (3, 70, 101)),
    )


def detr():
    def call(model, pixels):
        result = model(pixels)
        return result.logits, result.pred_boxes

    return Export(
        hf.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50"),
        call,
        ["logits", "boxes"],
        [PICTURE],
        pictures((2, 160, 224), (1, 480, 640), (1, 201, 133)),
    )


def whisper_encoder():
    return Export(
        hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
        lambda model, features: (model(features).last_hidden_state,),
        ["hidden"],
        [{0: "batch"}],
        [{"features": floats(batch, 80, 3000) / 2} for batch in (2, 1, 3)],
    )


def whisper_decoder():
    def call(model, ids, encoded):
        # Without a mask the model calls `torch.diff`, which the TorchScript exporter lacks.
        result = model.model.decoder(ids, torch.ones_like(ids), encoded, use_cache=False)
        return (model.proj_out(result.last_hidden_state),)

    sizes = [(2, 5, 100), (1, 20, 1500), (1, 1, 1500), (3, 7, 33)]
    return Export(
        hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"),
        call,
        ["logits"],
        [TOKENS, {0: "batch", 1: "frames"}],
        [
            {"input_ids": tokens(batch, n), "encoded": floats(batch, frames, 384)}
            for batch, n, frames in sizes
        ],
    )


def t5():
    sizes = [(2, 16, 5), (1, 64, 32), (4, 150, 1), (1, 1, 1)]
    return Export(
        hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"),
        lambda model, ids, mask, answer: (
            model(ids, attention_mask=mask, decoder_input_ids=answer, use_cache=False).logits,
        ),
        ["logits"],
        [TOKENS, TOKENS, {0: "batch", 1: "answer"}],
        [sentences(batch, n) | {"decoder_input_ids": tokens(batch, m)} for batch, n, m in sizes],
    )


def wav2vec2():
    return Export(
        hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h"),
        lambda model, samples: (model(samples).logits,),
        ["logits"],
        [{0: "batch", 1: "samples"}],
        [{"audio": floats(*size)} for size in [(2, 8000), (1, 48000), (1, 12345), (1, 400)]],
    )


def write_torch(export: Export, path: Path, *, dynamo: bool) -> None:
    names = list(export.requests[0])
    if dynamo:
        options = {"dynamic_shapes": (tuple(export.axes),)}
    else:
        options = {"dynamic_axes": dict(zip(names, export.axes, strict=True)), "opset_version": 17}
    example = tuple(map(torch.from_numpy, export.requests[0].values()))
    with torch.no_grad():
        torch.onnx.export(
            Positional(export).eval(),
            example,
            path,
            input_names=names,
            output_names=export.outputs,
            dynamo=dynamo,
            **options,
        )
    write_requests(path, export.requests)


def write_requests(path: Path, requests: list[dict[str, np.ndarray]]) -> None:
    for index, request in enumerate(requests):
        np.savez(path.with_suffix(f".{index}.npz"), **request)


def write_pipeline(path: Path, pipeline, rows: np.ndarray, targets: np.ndarray, **options) -> None:
    from skl2onnx import to_onnx

    rows = rows.astype(np.float32)
    path.write_bytes(to_onnx(pipeline.fit(rows, targets), rows[:1], **options).SerializeToString())
    write_requests(path, [{"X": rows[RANDOM.integers(len(rows), size=n)]} for n in (1, 37, 1000)])


def sklearn_forest(path: Path) -> None:
    from sklearn import datasets, ensemble, impute, pipeline, preprocessing

    rows, targets = datasets.load_breast_cancer(return_X_y=True)
    rows[RANDOM.random(rows.shape) < 0.05] = np.nan
    steps = (
        impute.SimpleImputer(),
        preprocessing.StandardScaler(),
        ensemble.RandomForestClassifier(random_state=0),
    )
    write_pipeline(path, pipeline.make_pipeline(*steps), rows, targets, options={"zipmap": False})


def sklearn_linear(path: Path) -> None:
    from sklearn import datasets, decomposition, linear_model, pipeline, preprocessing

    steps = preprocessing.MinMaxScaler(), decomposition.PCA(24), linear_model.LogisticRegression(max_iter=500)
    write_pipeline(path, pipeline.make_pipeline(*steps), *datasets.load_digits(return_X_y=True))


def writers() -> dict[str, Callable[[Path], None]]:
    found = {"sklearn-forest": sklearn_forest, "sklearn-linear": sklearn_linear}
    models = (
        resnet50,
        distilbert,
        distilgpt2,
        distilgpt2_step,
        dinov2,
        whisper_encoder,
        whisper_decoder,
        t5,
        wav2vec2,
        vit,
        detr,
    )
    for exporter, dynamo in ("script", False), ("dynamo", True):
        for make in models:
            name = f"{make.__name__.replace('_', '-')}-{exporter}"
            found[name] = lambda path, make=make, dynamo=dynamo: write_torch(make(), path, dynamo=dynamo)
    return found


def main(wanted: list[str]) -> int:
    FOLDER.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, write in writers().items():
        if (wanted and not name.startswith(tuple(wanted))) or (FOLDER / f"{name}.0.npz").exists():
            continue
        try:
            write(FOLDER / f"{name}.onnx")
            print(f"exported {name}", flush=True)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        print("could not export", *failed)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
