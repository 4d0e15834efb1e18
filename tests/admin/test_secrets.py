"""What the REPL, the command line and the dashboard leave out of a user's values."""

import collections
import dataclasses
import functools
import json
import types
from typing import NamedTuple

import msgspec
import pydantic
import pytest

import tasc
from tasc.admin.words import value_fields
from tasc.values.codec import Codec
from tasc.values.showing import ShowingCodec, is_secret
from tests.cli.programs import TASC, run
from tests.console.stage import Holder, start
from tests.web.test_access import get


@dataclasses.dataclass(frozen=True)
class Login:
    user: str
    pin: str = dataclasses.field(repr=False)


class Account(pydantic.BaseModel, extra="allow"):
    login: Login
    code: str = pydantic.Field(repr=False)
    sealed: pydantic.SecretStr
    _note: str = "HUSH"


class Server(NamedTuple):
    host: str
    password: str


@dataclasses.dataclass
class Masked:
    number: str

    def __repr__(self):
        return "Masked(****)"


class Frame(msgspec.Struct):
    login: Login
    token: str


ACCOUNT = Account(login=Login("ann", "HUSH"), code="HUSH", sealed="HUSH", api_key="HUSH")
STORABLE = [
    ACCOUNT,
    {"outer": [{"Authorization": "HUSH", "user": "ann"}]},
    {Login("ann", "HUSH"): 1},
    frozenset([Login("ann", "HUSH")]),
    Server("ann", "HUSH"),
    collections.OrderedDict(user="ann", secret={"deep": "HUSH"}),
]
LIVE = [
    collections.deque([Login("ann", "HUSH")]),
    types.MappingProxyType({b"cookie": "HUSH", "user": "ann"}),
    types.SimpleNamespace(user="ann", password="HUSH"),
    Frame(Login("ann", "HUSH"), "HUSH"),
    ["ann", Masked("HUSH")],
]
TYPES = [Account, Server]


def check(shown):
    text = shown if isinstance(shown, str) else json.dumps(shown)
    assert "ann" in text
    assert "HUSH" not in text


@pytest.mark.parametrize(
    "name",
    """password new_password1 PGPASSWORD token accessToken refresh_tokens csrfmiddlewaretoken secret
    client_secret SECRET_KEY api_key apikey APIKey X-Api-Key private_key Authorization Set-Cookie
    credentials auth db_pass""".split(),  # noqa: SIM905
)
def test_these_are_names_of_secrets(name):
    assert is_secret(name)


@pytest.mark.parametrize(
    "name",
    ["key", "cache_key", "tokens_used", "max_tokens", "token_count", "author", "secretary", 7],
)
def test_these_are_not(name):
    assert not is_secret(name)


@pytest.mark.parametrize("value", STORABLE + LIVE, ids=lambda value: type(value).__name__)
def test_a_value_is_shown_without_its_secrets_as_text_and_as_json(value):
    for shown in value_fields("state", value).values():
        check(shown)


@pytest.mark.parametrize("value", STORABLE, ids=lambda value: type(value).__name__)
def test_so_is_it_by_a_process_that_lacks_its_class(value):
    check(value_fields("state", ShowingCodec().unpack(Codec(TYPES).pack(value))))


def test_what_is_left_keeps_its_form():
    assert value_fields("state", [Login("ann", "1"), Server("a", "b")]) == {
        "state": [{"user": "ann"}, ["a", "<hidden>"]],
        "state_text": "[Login(user='ann'), Server(host='a', password=<hidden>)]",
    }


def test_an_object_stored_with_no_notes_shows_its_fields_only_where_its_class_is_known():
    old = {"dataclass": ["Login", {"user": "ann", "pin": "HUSH"}]}
    check(value_fields("state", ShowingCodec([Login]).unpack(old)))
    shown = value_fields("state", ShowingCodec().unpack(old))
    assert shown["state_text"] == "Login(user=<hidden>, pin=<hidden>)"


def test_a_field_stays_hidden_while_older_code_carries_it():
    older = Codec([dataclasses.make_dataclass("Login", ["user"])], carries=True)
    plain = Codec([Login]).pack(Login("ann", "HUSH"))
    del plain["dataclass"][2]["mark"]
    rewritten = older.pack(older.unpack(plain))
    assert "HUSH" in json.dumps(rewritten)
    check(value_fields("state", ShowingCodec().unpack(rewritten)))


def sign_in(user, password, **options):
    return ACCOUNT


def test_states_messages_and_jobs_in_memory_are_shown_without_secrets(rt, operator, clock):
    rt.start_scheduler(Holder, name="holder", interval="1s", timeout="1s")
    rt.schedule("holder", "a", ACCOUNT, detached=True).ready()
    check(operator("inspect holder/a"))
    start(rt, "periodic", sign_in, "ann", "HUSH")
    check(operator("inspect periodic/x"))
    clock.advance("1s")
    app = tasc.web.app(rt, authorize=lambda _: "read")
    page = get(app, "/task", "path=periodic/x")[1]
    assert "Account(" in page
    check(page)
    pool = rt.start_pool("p", retention="1h")
    job = pool.queue(sign_in, ("ann", "HUSH"), {"token": "HUSH"}, delay="1s")
    check(operator(f"job {job.id}"))
    clock.advance("1s")
    check(operator(f"job {job.id}")["result"])


def test_behind_a_wrapper_that_may_shift_them_all_positional_arguments_are_hidden(rt, operator):
    wrapper = functools.wraps(sign_in)(lambda password: sign_in("ann", password))
    job = rt.start_pool("p").queue(wrapper, ("HUSH",), delay="1s")
    assert operator(f"job {job.id}")["args"] == ["<hidden>"]


def test_a_stored_job_is_shown_without_secrets(folder):
    sqlite_url = f"sqlite:///{folder}/tasc.db"
    rt = tasc.Runtime(sqlite_url, pools={"default": {"types": TYPES, "handlers": [sign_in]}})
    with rt:
        by_position = rt.pool("default").submit(sign_in, "ann", "HUSH")
        by_name = rt.pool("default").submit(sign_in, ACCOUNT, password="HUSH")
        assert by_position.result(20) == by_name.result(20) == ACCOUNT
    app = tasc.web.app(rt, authorize=lambda _: "read")
    check(get(app, "/job", f"id={by_position.id}")[1])
    asked = run(*TASC, "repl", "--json", "--store", sqlite_url, input=f"job {by_name.id}")
    for part in "args", "result":
        check(json.loads(asked.stdout)[part])
    check(asked.stdout)
