"""Run two unmodified packages on ONNX Runtime, and again after `hybrid.onnxruntime.install()`.

    pip install rapidocr-onnxruntime magika
    python tests/checks/check_packages.py

Each engine gets a process of its own. RapidOCR reads pictures of text, and Magika names the types of
files from Python's own installation.
"""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

LINES = (
    "The quick brown fox jumps over the lazy dog",
    "Invoice 2024-118: 3 items, total $1,249.50",
    "Compiled once, for every shape",
    "OK",
)
FILES_OF_A_KIND = 5
SCORE_TOLERANCE = 1e-4


def picture(width: int, height: int, size: int, angle: int) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).multiline_text((30, 30), "\n".join(LINES), "black", font, spacing=size)
    return image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor="white")


def read_pictures() -> list[tuple[object, float]]:
    from rapidocr_onnxruntime import RapidOCR

    engine, found = RapidOCR(), []
    for layout in (800, 300, 30, 0), (517, 211, 18, 0), (1100, 420, 40, 7), (800, 300, 30, 180):
        lines, _ = engine(np.asarray(picture(*layout)))
        found += [([text, box], float(score)) for box, text, score in lines]
    return found


def name_files() -> list[tuple[object, float]]:
    from magika import Magika

    kinds: dict[str, list[Path]] = {}
    for folder in sorted({sysconfig.get_path(name) for name in ("stdlib", "purelib", "include")}):
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                kinds.setdefault(path.suffix, []).append(path)
    paths = [path for found in kinds.values() for path in found[:FILES_OF_A_KIND]]
    results = Magika().identify_paths(paths)
    return [([str(r.path), str(r.dl.label), str(r.output.label)], r.score) for r in results]


def in_float64(path: Path):
    import onnx

    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    for attribute in (a for node in model.graph.node if node.op_type == "Cast" for a in node.attribute):
        if attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.DOUBLE
    return model


def is_as_exact(pairs: list) -> bool:
    """Magika's variance cancels on short files, so ONNX Runtime's own scores depend on the batch size.

    There Hybrid must be at least as close to the scores in float64 as ONNX Runtime is at its best.
    """
    from magika import Magika

    import hybrid

    engine, paths = Magika(), [ours[0][0] for ours, _ in pairs]
    one_by_one = [engine.identify_path(path).score for path in paths]
    engine._onnx_session = hybrid.onnxruntime.InferenceSession(in_float64(engine._model_path))
    exact = np.array([engine.identify_path(path).score for path in paths])
    batched = ([score for _, score in side] for side in zip(*pairs, strict=True))
    ours, theirs, alone = (np.abs(scores - exact).max() for scores in (*batched, one_by_one))
    print(
        f"  from float64: Hybrid {ours:.1e}, ONNX Runtime {theirs:.1e} in a batch and {alone:.1e} one by one"
    )
    return ours <= min(theirs, alone)


def report(engine: str) -> None:
    if engine == "hybrid":
        import hybrid

        hybrid.onnxruntime.install()
    results = {"rapidocr": read_pictures(), "magika": name_files()}
    is_real = "onnxruntime.capi.onnxruntime_inference_collection" in sys.modules
    assert is_real == (engine == "onnxruntime")
    print(json.dumps(results))


def main() -> int:
    want, got = (
        json.loads(subprocess.check_output([sys.executable, __file__, engine]))
        for engine in ("onnxruntime", "hybrid")
    )
    failed = False
    for package in want:
        pairs = list(zip(got[package], want[package], strict=True))
        different = [(ours, theirs) for ours, theirs in pairs if ours[0] != theirs[0]]
        gap = max(abs(ours[1] - theirs[1]) for ours, theirs in pairs)
        print(f"{package}: {len(pairs) - len(different)} of {len(pairs)} the same, scores within {gap:.0e}")
        for ours, theirs in different:
            print(f"  {ours} against {theirs}")
        if apart := [(ours, theirs) for ours, theirs in pairs if abs(ours[1] - theirs[1]) > SCORE_TOLERANCE]:
            print(f"  {len(apart)} scores differ by more than {SCORE_TOLERANCE:.0e}")
            failed |= package != "magika" or not is_as_exact(apart)
        failed |= bool(different)
    return int(failed)


if __name__ == "__main__":
    sys.exit(report(sys.argv[1]) if sys.argv[1:] else main())
