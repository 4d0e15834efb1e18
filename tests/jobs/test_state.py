import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasc.jobs.lifecycle import (
    DOING,
    KEPT_STEPS,
    MOVES,
    QUEUED,
    RETRYING,
    WAITING,
    JobState,
    JobStatus,
)

pytestmark = pytest.mark.usefixtures("no_threads")


@given(st.lists(st.sampled_from(JobStatus), max_size=200))
def test_a_job_takes_only_the_moves_of_the_table_and_records_each(wishes):
    state, path = JobState(), [QUEUED]
    for now, status in enumerate(wishes):
        if status in MOVES[path[-1]]:
            state.move(status, now)
            path.append(status)
            assert state.steps[-2:] == (status, now)
        else:
            with pytest.raises(AssertionError):
                state.move(status, now)
        assert (state.status, state.attempts) == (path[-1], path.count(DOING))
    assert list(state.steps[::2]) == path[1:]


@given(st.integers(1, 150))
def test_a_long_history_keeps_its_first_step_and_the_latest(retries):
    state, path = JobState(), [WAITING, DOING, RETRYING] * retries
    for now, status in enumerate(path):
        state.move(status, now)
    assert list(state.steps[1::2]) == [0, *range(1, len(path))[1 - KEPT_STEPS :]]
    assert state.attempts == retries


@given(st.dictionaries(st.integers(0, 9), st.booleans()), st.lists(st.integers(0, 9)))
def test_each_dependency_counts_once(needs, ends):
    state = JobState()
    state.blockers = dict(needs)
    for index, ended in enumerate(ends):
        assert state.unblock(ended) == (needs.get(ended, False) and ended not in ends[:index])
    assert set(state.take_blockers()) == set(needs) - set(ends)
