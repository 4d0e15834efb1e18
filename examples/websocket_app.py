"""A Starlette app whose WebSocket clients share one poller for each key.

    pip install starlette uvicorn websockets
    python examples/websocket_app.py [PORT]
    python -m websockets ws://127.0.0.1:8000/watch/disk    # In as many terminals as you like.
    curl http://127.0.0.1:8000/pollers

The first client of a key starts its poller, and the last one to leave ends it.
"""

import asyncio
import contextlib
import shutil
import sys
import time
from collections.abc import AsyncIterator

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

import tasc

SOURCES = {"disk": lambda: shutil.disk_usage(".").free, "cpu": time.process_time}


class Poller(tasc.TascBehaviour[int, dict]):
    """Its state is how often it has polled."""

    def run(self, task_id: str, state: int | None) -> tasc.RunResult[int, dict]:
        poll = (state or 0) + 1
        return ("continue", {"key": task_id, "poll": poll, "value": SOURCES[task_id]()}, poll)


@contextlib.asynccontextmanager
async def lifespan(_app: Starlette) -> AsyncIterator[dict]:
    async with tasc.Runtime() as runtime:
        runtime.start_scheduler(Poller, interval="250ms", timeout="5s", immediate=True)
        yield {"runtime": runtime}


async def watch(socket: WebSocket) -> None:
    key = socket.path_params["key"]
    if key not in SOURCES:
        await socket.close()
        return
    await socket.accept()
    # A new client gets the last reading at once, and a slow one misses all but the newest ten.
    async with socket.state.runtime.schedule(Poller, key, replay=True, buffer=10) as readings:
        farewell = asyncio.create_task(close_when_the_client_leaves(socket, readings))
        try:
            with contextlib.suppress(WebSocketDisconnect):
                async for reading in readings:
                    await socket.send_json(reading)
        finally:
            farewell.cancel()


async def close_when_the_client_leaves(socket: WebSocket, readings: tasc.Subscription) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass
    readings.close()


async def pollers(request: Request) -> JSONResponse:
    tasks = request.state.runtime.tasks(Poller)
    return JSONResponse({task.task_id: task.subscribers for task in tasks})


app = Starlette(
    routes=[WebSocketRoute("/watch/{key}", watch), Route("/pollers", pollers)], lifespan=lifespan
)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000)
