"""An application to look at. Each test asks it for tasks and jobs of its own."""

import contextlib
import os
import pathlib

import fastapi
import starlette.exceptions

import supervisors
import tasc
import tasc.web

POOLS = ("mail", "bulk", "held", "saga")
pools = {"local": {"durable": False}, **{name: {} for name in POOLS}}
rt = tasc.Runtime(os.environ.get("STAGE_STORE"), pools=pools)
LONG = "LongName" * 12
NASTY = '<img src=x onerror="alert(1)">\u202e\ud800'


@rt.every("1h", name="count", history=20, evict_after="never", backoff="1h", max_backoff="1h")
class Count(tasc.TascBehaviour):
    def run(self, task_id, count):
        if str(task_id).startswith("bad"):
            raise ValueError(NASTY)
        return ("continue", f"said {(count or 0) + 1}", (count or 0) + 1)


@rt.every("1h", immediate=True, evict_after=1)
def doomed(_):
    raise KeyError("no luck")


@rt.every("1h", name=LONG, evict_after=1)
def long_named(_):
    raise KeyError(LONG)


def needs_file(path):
    return pathlib.Path(path).read_text()


def nothing(*_):
    return None


for pool in POOLS:
    rt.job(pool=pool)(needs_file)
    rt.job(pool=pool)(nothing)


class Ear(supervisors.Actor):
    pass


@rt.every("1h", immediate=True)
def fill_memory():
    rt.start_child(supervisors.Child("ear", Ear))
    rt.pool("local").queue(nothing, ("kept in memory",), delay="1h")


@contextlib.asynccontextmanager
async def lifespan(_):
    async with rt:
        yield


async def authorize(request):
    if request.cookies.get("role") == "expired":
        raise fastapi.HTTPException(401, "it has run out", {"WWW-Authenticate": "Bearer"})
    if request.cookies.get("role") == "stranger":
        raise starlette.exceptions.HTTPException(303, headers={"Location": "/login"})
    return {"admin": "write", "support": "read"}.get(request.cookies.get("role"))


api = fastapi.FastAPI(lifespan=lifespan)
api.mount("/ops/tasc", tasc.web.app(rt, authorize=authorize))
