import pykka
import pytest

from supervisors import Backoff, Child, DynamicSupervisor, kill, sibling
from supervisors.lowlevel import excuse_next_crash
from tests.supervisors.stage import Pooled, boom, logged, statuses


class Reporting(Pooled):
    reports_health = True


def test_a_child_is_evicted_at_its_limit_and_the_others_go_on(stage, caplog):
    root = stage.supervise(stage.child("a", evict_after=3), "b", max_restarts=0)
    ref = root.child("a")
    for _ in range(2):
        assert stage.tell(root, "a", boom) == ["fail a", "start a"]
    assert stage.tell(root, "a", boom) == ["fail a"]
    assert statuses(root) == {"b": "running"}
    assert len(logged(caplog, "child_evicted")) == 1
    with pytest.raises(pykka.ActorDeadError):
        ref.ask("anyone?")


def test_a_child_that_is_never_evicted_spends_no_budget(stage):
    root = stage.supervise(stage.child("a", evict_after="never"), max_restarts=0)
    for _ in range(10):
        assert stage.tell(root, "a", boom) == ["fail a", "start a"]


@pytest.mark.parametrize(("alive", "left"), [(4.9, {}), (5, {"a": "running"})])
def test_a_streak_ends_after_max_seconds_alive(stage, alive, left):
    root = stage.supervise(stage.child("a", evict_after=2))
    stage.tell(root, "a", boom)
    stage.advance(alive)
    stage.tell(root, "a", boom)
    assert statuses(root) == left


def test_a_long_life_ends_a_streak_even_if_a_sibling_cuts_it_short(stage):
    root = stage.supervise(stage.child("a", evict_after=2), "b", strategy="one_for_all")
    stage.tell(root, "a", boom)
    stage.advance(60)
    stage.tell(root, "b", boom)
    stage.tell(root, "a", boom)
    assert statuses(root) == {"a": "running", "b": "running"}


def test_the_streak_of_a_child_that_reports_its_health_ends_only_when_it_says_so(pooled):
    root = pooled.dynamic(Child("a", Reporting, (pooled, "a"), evict_after=2))
    pooled.tell(root, "a", boom)
    pooled.tell(root, "a", Reporting.report_healthy)
    assert pooled.tell(root, "a", boom) == ["fail a", "start a"]
    pooled.advance(60)
    assert pooled.tell(root, "a", boom) == ["fail a"]


def test_an_excused_crash_does_not_lengthen_the_streak(pooled):
    root = pooled.dynamic(pooled.child("a", evict_after=1))
    pooled.tell(root, "a", excuse_next_crash)
    assert pooled.tell(root, "a", boom) == ["fail a", "start a"]
    assert pooled.tell(root, "a", boom) == ["fail a"]


def test_a_child_whose_sibling_was_evicted_can_still_be_restarted(stage):
    root = stage.supervise(stage.child("a", evict_after=1), stage.child("b", sibling("a")))
    stage.tell(root, "a", boom)
    assert stage.tell(root, "b", boom) == ["fail b", "start b"]
    assert not root.child("b").ask(lambda b: b.args[0].is_alive())


def test_a_backoff_doubles_with_each_crash_up_to_its_limit(stage):
    root = stage.supervise(stage.child("a", evict_after="never", backoff=Backoff(1, 5)))
    for delay in (1, 2, 4, 5, 5):
        assert stage.tell(root, "a", boom) == ["fail a"]
        assert stage.advance(delay - 0.25) == []
        assert stage.advance(0.25) == ["start a"]
    stage.advance(5)
    stage.tell(root, "a", boom)
    assert stage.advance(1) == ["start a"]


def test_a_backoff_survives_any_number_of_failures():
    assert Backoff(1).delay(10**6) == 30


def test_the_failed_starts_of_an_evictable_child_do_not_spin(stage):
    root = stage.supervise(stage.child("a", evict_after=3))
    stage.script("start", "a", boom, boom)
    assert stage.tell(root, "a", boom) == ["fail a", "start a"]
    assert stage.advance(1) == ["start a"]
    assert statuses(root) == {}


def test_only_failed_starts_in_a_row_lengthen_the_pause_between_them(stage):
    root = stage.supervise(stage.child("a", evict_after="never"))
    for _ in range(5):
        stage.script("start", "a", boom, boom)
        assert stage.tell(root, "a", boom) == ["fail a", "start a"]
        assert stage.advance(0.11) == ["start a"]
        assert stage.advance(0.11) == []
        assert stage.advance(0.11) == ["start a"]
        assert statuses(root) == {"a": "running"}


def test_a_killed_supervisor_cannot_cancel_a_backoff_of_its_successor(stage):
    root = stage.supervise(stage.branch("s", stage.child("a", backoff=1)))
    branch = root.child("s")
    killed = branch._cell.actor
    kill(branch)
    stage.take()
    assert stage.tell(branch, "a", boom) == ["fail a"]
    killed.skip_backoff("a")  # As its abandoned thread may.
    assert stage.advance(1) == ["start a"]


def test_later_children_of_a_group_wait_out_the_backoff(stage):
    root = stage.supervise(stage.child("a", backoff=1), "b", strategy="rest_for_one")
    assert stage.tell(root, "a", boom) == ["fail a", "stop b"]
    assert statuses(root) == {"a": "restarting", "b": "restarting"}
    assert stage.advance(1) == ["start a", "start b"]


def test_terminating_a_child_in_its_backoff_releases_those_that_waited_for_it(stage):
    root = stage.supervise(stage.child("a", backoff=1), "b", strategy="rest_for_one")
    stage.tell(root, "a", boom)
    root.terminate_child("a")
    assert stage.advance(60) == ["start b"]


def test_a_shutdown_cancels_a_backoff(stage):
    root = stage.supervise(stage.child("a", backoff=1))
    stage.tell(root, "a", boom)
    root.stop()
    assert stage.system.timers.earliest()[0] == float("inf")
    assert stage.advance(60) == []


def test_a_backoff_can_be_skipped_and_then_does_not_fire(stage):
    root = stage.dynamic(stage.child("a", backoff=1))
    stage.tell(root, "a", boom)
    root.proxy().skip_backoff("a").get()
    assert stage.take() == ["start a"]
    assert stage.advance(60) == []


def test_a_subclass_chooses_the_first_children_and_the_limit_and_hears_each_exit(stage):
    exits = []

    class Keeper(DynamicSupervisor):
        def initial_children(self):
            return [stage.child("a")]

        def eviction_limit(self, child):
            return 2

        def on_child_exit(self, exit):
            exits.append((exit.child.id, exit.decision, exit.streak))

    root = Keeper.start(system=stage.system, max_restarts=0)
    stage.tell(root, "a", boom)
    stage.tell(root, "a", boom)
    assert exits == [("a", "restart", 1), ("a", "evict", 2)]
    assert not root.proxy().has_child("a").get()
