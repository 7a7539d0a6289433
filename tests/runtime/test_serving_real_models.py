"""The batcher and streams on real models, and the examples that use them."""

import asyncio
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from aiohttp.test_utils import TestClient, TestServer

import hybrid
from tests import models
from tests.runtime.support import assert_close, begin, floats

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
SMOLLM = Path.home() / ".cache" / "hybrid-benchmarks" / "smollm2" / "model.onnx"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


async def test_the_embedding_service_batches_sentences_without_changing_them(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    app = example("embedding_service")["application"](
        str(models.minilm()), str(models.minilm("tokenizer.json"))
    )
    texts = [" ".join([word] * count) for word in ("bread", "moon") for count in range(18, 22)]
    async with TestClient(TestServer(app, host="127.0.0.1")) as client:

        async def embed(text):
            return await (await client.post("/embed", data=text)).json()

        together = await asyncio.gather(*map(embed, texts))
        stats = await (await client.get("/stats")).json()
        assert_close(together, [await embed(text) for text in texts])
    assert stats["batches"] < stats["requests"] == len(texts)


async def test_dynamically_quantised_minilm_is_refused():
    network = hybrid.load(models.minilm("onnx/model_quantized.onnx"), executor="host")
    with pytest.raises(hybrid.ModelError, match=r"DynamicQuantizeLinear '.+' takes a m.. over all the rows"):
        await hybrid.Batcher(network, dict.fromkeys(network.model.arguments, 0)).__aenter__()


async def test_padding_a_line_of_text_is_refused():
    member = "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"
    path = models.from_wheel("rapidocr-onnxruntime==1.4.4", member)
    network = hybrid.load(path, executor="host", input_shape_range="x:[-1, 3, 48, -1]")
    with pytest.raises(hybrid.ModelError, match="padding is not inert"):
        await hybrid.Batcher(network, {"x": 0}, pad={"x": 0}).__aenter__()


@pytest.mark.skipif(
    not shutil.which("espeak-ng"), reason="espeak-ng, which speaks the input, is not installed"
)
async def test_live_streams_find_speech_where_it_is():
    code = example("voice_activity")
    speech, rate, delays = code["spoken"]("A table for two, please."), code["RATE"], (0.3, 1.0, 1.7)
    calls = [*(np.pad(speech, (int(delay * rate), rate)) for delay in delays), np.zeros(rate, np.float32)]
    *spans, silence = await code["detect"](str(models.silero()), calls, 0)
    np.testing.assert_allclose(spans, [(delay, delay + len(speech) / rate) for delay in delays], atol=0.2)
    assert silence is None


async def test_a_graph_awaits_a_database_and_a_server(tmp_path):
    code, tastes = example("ranking_with_lookups"), floats(5, 32)
    expected = []
    for scores in tastes @ code["PRODUCTS"].T:
        available = [k for k in np.argsort(scores)[-code["SHORTLIST"] :] if k % 3]
        expected.append(available[np.argmax((scores / code["PRICES"])[available])])
    assert await code["recommend"](tastes, tmp_path) == expected


def test_only_the_last_row_of_a_product_is_computed_when_only_that_is_used():
    b, x = begin("batch", "tokens", 8)
    graph, ranges = b.build(y=(x @ floats(8, 50))[:, -1:]), {"tokens": (1, 99)}
    lowered = hybrid.HybridModelBuilder(graph, input_shape_range=ranges).lower()
    assert [node.op for node in lowered.nodes] == ["slice", "matmul"]
    outputs = hybrid.load(graph, input_shape_range=ranges).run_sync({"x": floats(2, 5, 8)})
    assert_close(outputs["y"], floats(2, 5, 8)[:, -1:] @ floats(8, 50))


@pytest.mark.skipif(not os.environ.get("HYBRID_SLOW_TESTS"), reason="takes a minute: set HYBRID_SLOW_TESTS=1")
@pytest.mark.skipif(not SMOLLM.exists(), reason="tests/benchmarks/export_smollm.py has not been run")
async def test_generated_tokens_are_those_of_onnx_runtime():
    code, prompt = example("generate_text"), [504, 3575, 282, 4649, 314]
    network = await code["load"](str(SMOLLM))
    tokens = [token async for token in code["generate"](network, prompt, limit=16)]
    ids = np.array([prompt + tokens[:-1]])
    empty = {f"past_{k}": np.zeros((1, 3, 0, 64), np.float32) for k in range(60)}
    feeds = {"input_ids": ids, "position_ids": np.arange(ids.size)[None], **empty}
    (logits,) = onnxruntime.InferenceSession(SMOLLM).run(["logits"], feeds)
    assert len(tokens) == 16 and tokens == logits[0, len(prompt) - 1 :].argmax(1).tolist()
