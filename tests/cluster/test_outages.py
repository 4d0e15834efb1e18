"""The store fails, `tasc health` says so, and the node heals unaided."""

import fcntl

import pytest
from typer.testing import CliRunner

from tasc.cli.flags import app
from tests.cluster.history import violations
from tests.cluster.nodes import on_postgres, on_sqlite
from tests.cluster.sabotage import OF_A_NEW_SESSION, OPERATIONS
from tests.postgres import Postgres
from tests.waiting import eventually

pytestmark = pytest.mark.slow


def complaint(node):
    """What `tasc health` prints, if it fails."""
    result = CliRunner().invoke(app, ["health", "--control", node.control], catch_exceptions=False)
    assert result.exit_code in (0, 1)
    return result.output if result.exit_code else ""


def heals(cluster, node):
    node.leads()
    assert complaint(node) == ""
    eventually(lambda: "store_connected" in node.stderr)
    assert "store_failed" in node.stderr
    assert "Traceback" not in node.stderr
    assert violations(*cluster.wind_up()) == []


def test_each_store_operation_fails_in_turn_and_scheduling_resumes(cluster, control):
    cluster.start("peer", tasks=[]).ready()
    # Only a node that has read no events yet asks for the sessions alone.
    first = [["break_operation", "sessions"]]
    node = cluster.start("a", control=control, lease="1s", first=first)
    node.ask("retry_sooner", 0.2)
    for operation in OPERATIONS:
        node.ask("break_operation", operation)
        if operation in OF_A_NEW_SESSION:
            node.ask("lose_next_reply", "look")
        eventually(lambda name=operation: f"broken_{name}" in complaint(node))
        node.ask("mend")
        node.leads()
    heals(cluster, node)


def test_a_run_whose_commit_landed_unacknowledged_is_delivered_once_and_not_repeated(
    cluster, control
):
    node = cluster.start("a", control=control).ready()
    node.ask("lose_next_reply", "commit")
    node.says("failed")
    heals(cluster, node)
    counts = [run.count for run in node.said("ran")]
    assert counts == list(range(1, len(counts) + 1))


def test_a_run_whose_commit_failed_is_committed_later_and_not_repeated(cluster, control):
    node = cluster.start("a", control=control).ready()
    node.ask("break_operation", "commit")
    node.says("failed")
    doomed = node.said("ran")[-1]
    node.ask("mend")
    heals(cluster, node)
    assert [run.key for run in node.said("ran") if run.count == doomed.count] == [doomed.key]
    assert doomed.count in [each.count for each in node.said("heard")]


@on_sqlite
def test_a_full_disk_is_reported_and_healed(cluster, control):
    node = cluster.start("a", control=control).ready()
    node.leads()
    node.ask("limit_files", 1000)
    eventually(lambda: "disk I/O error" in complaint(node))
    node.ask("limit_files", None)
    heals(cluster, node)


@on_sqlite
def test_a_node_held_up_by_a_frozen_peer_says_so_and_heals(cluster, control, tmp_path):
    node = cluster.start("a", control=control, lease="500ms").ready()
    with (tmp_path / "tasc.db-locks/turn").open() as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # As a peer does throughout a write.
        eventually(lambda: "may be holding its lock" in node.stderr)
        assert complaint(node)
    heals(cluster, node)


@on_postgres
@pytest.mark.parametrize("cut", ["hang_up", "go_silent"])
def test_a_store_that_is_unreachable_at_the_start_is_awaited_and_its_password_kept(
    cluster, control, proxy, cut
):
    getattr(proxy, cut)()
    node = cluster.start("a", url=proxy.url, control=control, lease="1s")
    eventually(lambda: "store_failed" in node.stderr)
    assert node.ask("calls", "commit") == 0
    told = complaint(node)
    assert "postgresql://tasc:***@127.0.0.1" in told
    assert node.said("init") == []
    proxy.heal()
    heals(cluster, node)
    assert Postgres.PASSWORD not in told + node.stderr
