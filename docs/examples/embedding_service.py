"""An HTTP service that embeds sentences with MiniLM, and batches the requests of its clients.

pip install aiohttp huggingface_hub "tokenizers>=1"
python docs/examples/embedding_service.py
curl localhost:8080/embed --data-binary "How do I keep bread fresh?"
curl localhost:8080/stats
"""

import asyncio
from collections.abc import AsyncIterator

import attrs
import numpy as np
from aiohttp import web
from huggingface_hub import hf_hub_download
from semantic_search import INPUTS, MAX_TOKENS, REPOSITORY, embedder
from tokenizers import Tokenizer

import hybrid

BATCHER = web.AppKey("batcher", hybrid.Batcher)


def application(model: str, vocabulary: str) -> web.Application:
    tokenizer = Tokenizer.from_file(vocabulary).compile()

    async def lifetime(app: web.Application) -> AsyncIterator[None]:
        graph = await asyncio.to_thread(embedder, model)
        zeros = dict.fromkeys(INPUTS, 0)
        async with (
            await hybrid.load_async(graph, input_shape_range={"tokens": (1, MAX_TOKENS)}) as network,
            hybrid.Batcher(network, axes=zeros, pad=zeros, when_full="refuse") as app[BATCHER],
        ):
            yield

    async def embed(request: web.Request) -> web.Response:
        ids = np.array([tokenizer.encode(await request.text(), padding=None).ids[:MAX_TOKENS]], np.int64)
        feeds = dict(zip(INPUTS, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=True))
        try:
            outputs = await request.app[BATCHER].run(feeds)
        except hybrid.OverloadError:
            raise web.HTTPServiceUnavailable() from None
        return web.json_response(outputs["embedding"][0].tolist())

    async def stats(request: web.Request) -> web.Response:
        return web.json_response(attrs.asdict(request.app[BATCHER].stats()))

    app = web.Application()
    app.cleanup_ctx.append(lifetime)
    app.add_routes([web.post("/embed", embed), web.get("/stats", stats)])
    return app


if __name__ == "__main__":
    files = (hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    # With handler_cancellation, a client that hangs up takes its request out of the queue.
    web.run_app(application(*files), host="127.0.0.1", port=8080, handler_cancellation=True)
