"""Nodes as web servers run them: many alike, forked, and killed."""

import itertools
from datetime import datetime

import pytest

from tests.cli.programs import is_running
from tests.cluster.history import violations

pytestmark = pytest.mark.slow


def test_four_workers_of_one_name_forked_at_different_moments_run_each_due_time_once(cluster):
    schedule = {"interval": "100ms", "mode": "rate", "misfire": "all"}
    options = {"tasks": [], "detached": ["t"], "schedule": schedule, "forks_first": True}
    workers = [cluster.start("web", **options) for _ in range(2)]  # These race to be first.
    workers[0].says("heard")
    workers += [cluster.start("web", **options) for _ in range(2)]
    for worker in workers:
        worker.ready().says("heard")
    assert workers[3].task("t").nodes == ["web"] * 4

    [owner] = [worker for worker in workers if worker.said("ran")]
    owner.stop()
    workers.remove(owner)
    for worker in workers:
        worker.hears_past(owner.said("ran")[-1].count + 2)
    for worker in workers:
        worker.stop()

    dues = sorted(datetime.fromisoformat(run.due) for n in cluster.nodes for run in n.said("ran"))
    assert {round((b - a).total_seconds(), 1) for a, b in itertools.pairwise(dues)} == {0.1}
    assert [node.stderr for node in cluster.nodes] == [""] * 4


def test_a_child_forked_after_the_start_is_refused_and_its_exit_leaves_the_session_alone(cluster):
    parent = cluster.start("parent").ready()
    peer = cluster.start("peer").ready()
    assert parent.ask("fork_and_schedule") == 0
    assert "forked" in parent.says("refused").error

    peer.looks_for_the_dead()
    parent.leads()
    assert peer.task("t").nodes == ["parent", "peer"]
    assert parent.ask("calls", "open_session") == 1
    assert (parent.stderr, peer.stderr) == ("", "")


def test_a_forked_child_does_not_keep_its_killed_parent_alive(cluster):
    parent = cluster.start("parent").ready()
    heir = cluster.start("heir").ready()
    child = parent.ask("fork_and_linger")
    parent.kill()
    heir.leads()
    assert is_running(child)
    assert violations(*cluster.wind_up()) == []


@pytest.fixture
def lease_only(cluster):
    return f"{cluster.url}?liveness=lease"


def test_with_liveness_by_lease_a_killed_node_keeps_its_place_while_its_lease_lasts(
    cluster, lease_only
):
    owner = cluster.start("a", url=lease_only).ready()
    peer = cluster.start("b", url=lease_only).ready()
    owner.kill()
    peer.looks_for_the_dead()
    assert peer.task("t").nodes == ["a", "b"]
    assert peer.said("ran") == []


def test_with_liveness_by_lease_a_killed_node_is_replaced_when_its_lease_ends(cluster, lease_only):
    owner = cluster.start("a", url=lease_only, lease="500ms").ready()
    heir = cluster.start("b", url=lease_only).ready()
    owner.kill()
    heir.leads()
    assert violations(*cluster.wind_up()) == []
