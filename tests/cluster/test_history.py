"""The checker must be able to fail."""

from types import SimpleNamespace

import pytest

from tests.cluster.history import violations


def step(kind, count, **changes):
    fields = {"count": count, "seq": count, "mark": f"m{count}", "follows": f"m{count - 1}"}
    return SimpleNamespace(kind=kind, task="t", **fields | changes)


def heard(*counts):
    return [step("heard", count) for count in counts]


def lagged(missed):
    return [step("lagged", 0, missed=missed)]


def verdicts(said, stored=4):
    owner = [step("init", 0, joiner="b"), *(step("ran", count) for count in range(1, stored + 1))]
    found = violations({"a": owner, "b": said}, {"t": (stored, f"m{stored}")})
    return {each.split(": ")[1] for each in found}


def test_a_gap_that_was_reported_and_a_run_that_never_committed_are_no_violation():
    uncommitted = step("ran", 2, mark="other")
    assert verdicts([*heard(1), uncommitted, *lagged(2), *heard(4)]) == set()


@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        (heard(1, 2, 2), "repeated or reordered"),
        (heard(1, 2, 1), "repeated or reordered"),
        (heard(1, 3), "missing"),
        (heard(2, 3), "missing"),
        (heard(1) + lagged(1) + heard(4), "missing"),
        (heard(1, 2, 3, 4, 5), "lost"),
        ([step("heard", 1, mark="other")], "forked"),
        ([step("ran", 3, mark="other", follows="uncommitted")], "forked"),
        ([step("heard", 1, seq=2)], "misnumbered"),
        ([step("notice", 0, event="Stopped")], "disturbed"),
    ],
)
def test_each_kind_of_violation_is_found(said, verdict):
    assert verdicts(said) == {verdict}


def test_a_task_that_has_left_the_store_is_lost():
    assert violations({"a": heard(1)}, {}) == ["t: lost: the store has no state"]
