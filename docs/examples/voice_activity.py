"""Finds speech in many live audio streams at once, with Silero VAD.

    apt install espeak-ng
    pip download --no-deps silero-vad==6.3 && unzip -j silero_vad-*.whl '*/silero_vad.onnx'
    python docs/examples/voice_activity.py silero_vad.onnx

Each caller is silent for a while, says a sentence, and is silent again.
"""

import asyncio
import io
import subprocess
import sys
import wave

import numpy as np

import hybrid

RATE, CHUNK, CONTEXT = 16000, 512, 64
CALLERS = 100


def detector(path: str) -> hybrid.Graph:
    """Silero finds nothing unless each chunk follows the 64 samples before it, so those are state too."""
    b = hybrid.GraphBuilder("detector")
    chunk = b.input("chunk", np.float32, ["callers", CHUNK])
    context = b.input("context", np.float32, ["callers", CONTEXT])
    state = b.input("state", np.float32, [2, "callers", 128])
    speech, state = b.call(hybrid.read_graph(path), b.op.Concat(context, chunk, axis=1), state, RATE)
    return b.build(speech=speech, next_state=state, next_context=chunk[:, -CONTEXT:])


def spoken(text: str) -> np.ndarray:
    sound = subprocess.run(["espeak-ng", "--stdout", text], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(sound)) as file:
        samples = np.frombuffer(file.readframes(len(sound)), np.int16) / 32768
        times = np.arange(0, len(samples), file.getframerate() / RATE)
    return np.trim_zeros(np.interp(times, np.arange(len(samples)), samples).astype(np.float32))


async def listen(batcher: hybrid.Batcher, audio: np.ndarray, pause: float) -> tuple[float, float] | None:
    """When speech starts and ends, in seconds."""
    stream = batcher.stream(
        carry={"next_state": "state", "next_context": "context"},
        initial={"state": np.zeros((2, 1, 128)), "context": np.zeros((1, CONTEXT))},
    )
    heard = []
    for start in range(0, len(audio) - CHUNK + 1, CHUNK):
        await asyncio.sleep(pause)
        outputs = await stream.run({"chunk": audio[None, start : start + CHUNK]})
        if outputs["speech"].item() > 0.5:
            heard.append(start)
    return (heard[0] / RATE, (heard[-1] + CHUNK) / RATE) if heard else None


async def detect(path: str, calls: list[np.ndarray], pause: float) -> list[tuple[float, float] | None]:
    async with (
        await hybrid.load_async(await asyncio.to_thread(detector, path)) as network,
        hybrid.Batcher(network, axes={"chunk": 0, "context": 0, "state": 1}) as batcher,
    ):
        spans = await asyncio.gather(*(listen(batcher, audio, pause) for audio in calls))
        print(batcher.stats())
        return spans


if __name__ == "__main__":
    speech = spoken("Hello, I would like to book a table for two.")
    delays = np.linspace(0.2, 2, CALLERS)
    calls = [np.pad(speech, (int(delay * RATE), RATE)) for delay in delays]
    spans = asyncio.run(detect(sys.argv[1], calls, CHUNK / RATE))
    for delay, span in zip(delays[::10], spans[::10], strict=True):
        print(f"spoke from {delay:.2f} to {delay + len(speech) / RATE:.2f} s, heard {span}")
