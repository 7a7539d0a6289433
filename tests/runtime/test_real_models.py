"""Published models, against ONNX Runtime."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import hybrid
from tests import models
from tests.runtime.support import executors_of, floats

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def assert_agree(actual, expected, tolerance=1e-3):
    """The tolerance is a share of each output's largest magnitude."""
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def vowel(samples):
    """Harmonics under two formants, which Silero takes for speech."""
    time = np.arange(samples) / 16000
    pitches = 130 * np.arange(1, 25)
    weights = np.exp(-(((pitches - 700) / 250) ** 2)) + 0.5 * np.exp(-(((pitches - 1200) / 300) ** 2)) + 0.05
    return (0.1 * weights @ np.sin(2 * np.pi * pitches[:, None] * time)).astype(np.float32)[None]


async def test_silero_follows_a_stream_at_both_sample_rates():
    network, peer = hybrid.load(models.silero()), onnxruntime.InferenceSession(models.silero())
    assert executors_of(network.model) == ["native"]
    for batch, rate, samples in [(1, 16000, 576), (5, 16000, 576), (2, 8000, 288)]:
        state = np.zeros((2, batch, 128), np.float32)
        for step in range(3):
            feeds = {"input": floats(batch, samples, seed=step) / 10, "state": state, "sr": np.array(rate)}
            outputs = await network.run(feeds)
            assert_agree(outputs.values(), peer.run(None, feeds))
            state = outputs["stateN"]


def test_minilm_embeds_padded_batches_of_any_shape():
    network, peer = hybrid.load(models.minilm()), onnxruntime.InferenceSession(models.minilm())
    assert executors_of(network.model) == ["native"]
    rng = np.random.default_rng(0)
    for lengths in [[1], [13], [40, 7, 22]]:
        mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
        ids = rng.integers(1000, 20000, mask.shape) * mask
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
        assert_agree(network.run_sync(feeds).values(), peer.run(None, feeds))
    with pytest.raises(hybrid.NodeError, match=r"Gather.*99999"):
        network.run_sync({**feeds, "input_ids": np.full_like(ids, 99999)})


def test_silero_then_an_if_then_piper_run_as_one_graph():
    b = hybrid.GraphBuilder("answer")
    chunk, phonemes = b.input("chunk", np.float32, [1, 576]), b.input("phonemes", np.int64, [1, "n"])
    state, scales = np.zeros((2, 1, 128), np.float32), np.float32([0, 1, 0])  # no noise in the voice
    speech, _ = b.call(hybrid.read_graph(models.silero()), input=chunk, state=state, sr=16000)

    def speak():
        voice = hybrid.read_graph(models.piper())
        return b.call(voice, input=phonemes, input_lengths=[phonemes.shape[1]], scales=scales).reshape(-1)

    reply = b.cond(speech[0, 0] > b.input("threshold", np.float32, []), speak, lambda: np.float32([]))
    network = hybrid.load(b.build(speech=speech, reply=reply))

    ids = np.random.default_rng(0).integers(3, 120, (1, 20))
    detector, voice = (onnxruntime.InferenceSession(path) for path in (models.silero(), models.piper()))
    chunks = vowel(576), np.zeros((1, 576), np.float32)
    loud, quiet = (detector.run(None, {"input": c, "state": state, "sr": np.array(16000)})[0] for c in chunks)
    (audio,) = voice.run(None, {"input": ids, "input_lengths": np.array([20]), "scales": scales})
    feeds = {"phonemes": ids, "threshold": (loud + quiet) / 2}
    spoken, silent = (network.run_sync({"chunk": chunk, **feeds}) for chunk in chunks)
    assert_agree([spoken["speech"], silent["speech"]], [loud, quiet])
    assert_agree([spoken["reply"]], [audio.ravel()], 1e-2)
    assert silent["reply"].shape == (0,)


async def test_the_semantic_search_example_finds_the_right_documents():
    example = runpy.run_path(str(EXAMPLES / "semantic_search.py"))
    files = str(models.minilm()), str(models.minilm("tokenizer.json"))
    answers = await example["search"](example["QUERIES"], *files)
    assert [document for _, document in answers] == [example["DOCUMENTS"][k] for k in (0, 1, 4)]
