import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisors.supervision.child import Backoff, RestartIntensity, decide_restart, restart_group

pytestmark = pytest.mark.usefixtures("no_threads")

seconds = st.floats(0, 1e6)


@given(seconds, seconds, st.integers(0, 10**6))
def test_a_backoff_never_shrinks_and_stays_within_its_bounds(first, longest, failures):
    backoff = Backoff(first, longest)
    assert first <= backoff.delay(failures) <= backoff.delay(failures + 1) <= max(first, longest)


@given(st.integers(0, 5), st.integers(1, 10), st.lists(st.integers(0, 4)))
def test_a_supervisor_gives_up_exactly_when_its_window_is_full(most, window, gaps):
    intensity, restarts = RestartIntensity(most, window), []
    for now in itertools.accumulate(gaps):
        has_room = sum(now - earlier <= window for earlier in restarts) < most
        decision = decide_restart("permanent", None, True, 1, intensity, now)
        assert decision == ("restart" if has_room else "give_up")
        restarts += [now] * has_room


@given(
    st.sampled_from(["permanent", "transient", "temporary"]),
    st.integers(1, 5) | st.just("never"),
    st.booleans(),
    st.integers(0, 9),
)
def test_a_child_with_evict_after_never_takes_its_supervisor_down(restart, limit, crashed, streak):
    decision = decide_restart(restart, limit, crashed, streak, RestartIntensity(0, 1), 0)
    assert decision != "give_up"
    is_over_limit = crashed and limit != "never" and streak >= limit
    assert (decision == "evict") == (is_over_limit and restart != "temporary")


@given(st.integers(0, 5), st.integers(0, 5))
def test_the_strategies_restart_ever_wider_groups_around_the_dead_child(before, after):
    children = list(range(-before, after + 1))
    assert restart_group("one_for_one", children, 0) == [0]
    assert restart_group("rest_for_one", children, 0) == [n for n in children if n >= 0]
    assert restart_group("one_for_all", children, 0) == children
