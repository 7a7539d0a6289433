"""A graph that waits for a database and an HTTP server in the middle of a run.

    pip install aiohttp
    python docs/examples/ranking_with_lookups.py

Native code shortlists products. Their prices then come from SQLite while their stock comes from a local
server, and native code ranks what is in stock.
"""

import asyncio
import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

import hybrid

PRODUCTS = np.random.default_rng(0).standard_normal((1000, 32), np.float32)
PRICES = np.arange(len(PRODUCTS)) % 50 + 1.0
SHORTLIST = 8


async def warehouse(request: web.Request) -> web.Response:
    return web.json_response([product % 3 for product in await request.json()])


def ranker(database: Path, session: ClientSession) -> hybrid.Graph:
    def prices(ids: np.ndarray) -> list[float]:  # it blocks, so it gets a thread
        query = "SELECT price FROM json_each(?) AS wanted JOIN products ON products.id = value ORDER BY key"
        with closing(sqlite3.connect(database)) as connection:
            return [price for (price,) in connection.execute(query, [json.dumps(ids.tolist())])]

    async def stock(ids: np.ndarray) -> list[int]:
        async with session.post("/stock", json=ids.tolist()) as response:
            return await response.json()

    b = hybrid.GraphBuilder("ranker")
    scores, ids = b.op.TopK(b.input("taste", np.float32, [32]) @ PRODUCTS.T, [SHORTLIST], outputs=2)
    value = scores / b.python(prices, ids, signature="int64[n] -> float32[n]")
    available = b.python(stock, ids, signature="int64[n] -> int64[n]") > 0
    return b.build(best=ids[b.op.Where(available, value, -np.inf).argmax()])


async def recommend(tastes: np.ndarray, folder: Path) -> list[int]:
    with closing(sqlite3.connect(folder / "shop.db")) as connection, connection:
        connection.execute("CREATE TABLE products (id INTEGER PRIMARY KEY, price REAL)")
        connection.executemany("INSERT INTO products VALUES (?, ?)", enumerate(PRICES.tolist()))
    app = web.Application()
    app.add_routes([web.post("/stock", warehouse)])
    async with (
        TestServer(app, host="127.0.0.1") as server,
        ClientSession(server.make_url("/"), raise_for_status=True) as session,
        await hybrid.load_async(ranker(folder / "shop.db", session)) as network,
    ):
        return [outputs["best"].item() async for outputs in network.map({"taste": x} for x in tastes)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(asyncio.run(recommend(np.random.default_rng(1).standard_normal((5, 32)), Path(scratch))))
