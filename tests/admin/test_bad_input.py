import dataclasses
import io
import json
import shlex
import sys
import uuid
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tasc.admin.commands import COMMANDS, AdminRequest
from tasc.admin.words import read_id, read_json, spell, split_word, value_fields
from tasc.console.render import Screen, draw
from tests.console.stage import Holder, fail, start
from tests.waiting import PATIENCE

NASTY = "[bold red]x[/nothing] :smile: \x1b[2J\x1b]0;title\x07\x9b\r\u202e"


class Unprintable:
    def __init__(self, error=ValueError):
        self.error = error

    def __repr__(self):
        raise self.error


@dataclasses.dataclass
class Iceberg:
    below: str = dataclasses.field(repr=False)


@pytest.fixture
def hold(rt):
    rt.start_scheduler(Holder, name="holder", interval="1s", timeout="1h")
    return lambda id, state: rt.schedule("holder", id, state, detached=True).ready(PATIENCE)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("tre", "did you mean 'tree'?"),
        ("help kil", "did you mean 'kill'?"),
        ("complete", "there is no command"),
        ("inspect countr/a", "did you mean 'counter/a'?"),
        ("kill subscriber", "did you mean 'subscribers'?"),
        ("tasks countr", "did you mean 'counter'?"),
        ("schedule countr b", "did you mean 'counter'?"),
        ("jobs mail", "there is no pool 'mail'"),
        ("jobs --before noon", "pass the id of a job"),
        ("pause", "write it as: pause PATH"),
        ("nodes all", "write it as: nodes"),
        ("schedule counter", "it needs an id"),
        ("schedule counter b {oops", "the args are not JSON"),
        ("schedule counter b " + "[" * 100_000, "the args are not JSON"),
        ("pause pools", "is for a task or a scheduler"),
        ("stop control", "is for a task or a scheduler"),
        ("tail pools", "is for a task or a scheduler"),
        ("kill runtime", "nothing supervises the root"),
        ("cancel x", "`jobs` lists their ids"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_answered_with_its_remedy(operator, line, remedy):
    assert remedy in operator.error(line)


def test_ids_of_every_kind_can_be_addressed_as_they_are_shown(operator, hold):
    ids = ["a b", "a/b", "a/", "/", "", " a", "日本語", "مرحبا", "it's", '"a"', "a", "a\nb", NASTY]
    ids += [7, "7", -1.5, None, ("eu", 1), "('eu', 1)", b"a", uuid.UUID(int=1), date(2030, 1, 1)]
    for number, id in enumerate(ids):
        hold(id, number)
    paths = [task["path"] for task in operator("tasks holder")["tasks"]]
    assert [operator(f"inspect {path}")["state"] for path in paths] == list(range(len(ids)))


@pytest.mark.parametrize(
    ("id", "path"),
    [
        ("a b", '"holder/a b"'),
        ("a b", 'holder/"a b"'),
        ("a b", r"holder/a\ b"),
        ("7", "holder/7"),
        (("eu", 1), 'holder/["eu",1]'),
        (date(2030, 1, 1), "holder/2030-01-01"),
    ],
)
def test_an_id_can_be_typed_in_the_other_usual_ways(operator, hold, id, path):
    hold(Unprintable(), "in the way")
    hold(id, "found")
    assert operator(f"inspect {path}")["state"] == "found"


@pytest.mark.parametrize("as_json", [False, True])
def test_markup_and_escapes_are_shown_as_text(rt, clock, operator, hold, monkeypatch, as_json):
    class Raw:
        def __repr__(self):
            return NASTY

    hold(NASTY, Raw())
    start(rt, "[red]feed", fail, NASTY)
    replies = operator.tail("-n 1 holder")
    clock.advance("1s")
    monkeypatch.setattr(sys, "stderr", output := io.StringIO())
    screen = Screen(operator.ask, as_json, output)
    for reply in replies:
        screen.show(reply)
    for line in ("tree", "tasks", "crashes", f"inspect holder/{NASTY!r}", f"kill {NASTY}", NASTY):
        before = output.tell()
        screen.perform(AdminRequest.typed(line))
        assert "[bold" in output.getvalue()[before:]
    assert output.getvalue().replace("\n", "").isprintable()
    assert output.getvalue().count("[bold red]x[/nothing] :smile:") >= 7


@pytest.mark.parametrize(
    "state",
    ["x" * 10**6, list(range(10**5)), Iceberg("x" * 10**6), 10**5000, [["x" * 200] * 30] * 30],
    ids=["text", "list", "short repr", "number", "nested"],
)
def test_a_huge_state_is_cut_short(operator, hold, state):
    hold("x", state)
    assert len(json.dumps(operator("inspect holder/x"))) < 10_000


def test_a_small_state_reaches_scripts_as_it_is(operator, hold):
    hold("x", state := {"said": ["wait...", "wait…", "\0"], "n": 1.5})
    assert operator("inspect holder/x")["state"] == state


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_a_repr_that_raises_is_survived(clock, operator, hold, error):
    hold("x", [Unprintable(error)])
    replies = operator.tail("-n 1 holder/x")
    clock.advance("1s")
    assert f"repr raised {error.__name__}" in operator.facts("holder/x")["state"]
    assert [error.__name__ in reply["message_text"] for reply in replies] == [True]


def test_a_ctrl_c_that_lands_while_a_value_is_shown_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt):
        value_fields("message", [Unprintable(KeyboardInterrupt)])


def test_nothing_that_is_typed_is_evaluated(rt, folder, operator):
    code = f"(open({str(folder / 'proof')!r}, 'w'),)"
    operator(f"schedule counter {code}")
    assert rt.task("counter", code).state == 0
    assert not (folder / "proof").exists()


_TRICKY = st.text(st.sampled_from("ab1-.e,/\\'\"()[]{} \t\n\0\x1b\ud800日"), max_size=12)
_TEXT = _TRICKY | st.text(max_size=12)
_IDS = st.recursive(
    _TEXT | st.integers() | st.none() | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)
_JSON = st.recursive(
    _TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=5,
)
_WORDS = st.sampled_from(
    ["counter", "counter/a", "counter/", "schedulers/", "pools", "-n 0", "[1]"]
)


@given(_IDS)
def test_an_id_reads_back_from_its_spelling(id):
    assert read_id(spell(id)) == id
    assert spell(id).isprintable()


@given(_TEXT)
def test_splitting_off_a_word_loses_only_spaces(text):
    assert "".join("".join(split_word(text)).split()) == "".join(text.split())


@given(_IDS, _JSON, st.sampled_from([str, shlex.quote]))
def test_an_id_and_its_args_are_told_apart_and_read_back(id, args, quote):
    id_text, args_text = split_word(f"{id!r}  {quote(json.dumps(args))}")
    assert (read_id(id_text), read_json(args_text)) == (id, args)


@settings(max_examples=300)
@given(st.sampled_from(sorted(COMMANDS)) | _TEXT, st.lists(_WORDS | _TEXT, max_size=3), _TRICKY)
def test_any_line_gets_an_answer_or_a_refusal(rt, clock, operator, command, words, glue):
    request = AdminRequest.typed(f"{command} {(glue[:1] or ' ').join(words)}")
    reply = next(operator.ask(request))
    if reply is None:
        assert request.command == "tail"
    elif reply["ok"]:
        assert all(line.plain.isprintable() for line in draw(reply, 80))
    else:
        assert not reply["error"].startswith("the command failed")
