import pytest

import tasc
from tests.cluster.history import violations
from tests.cluster.nodes import on_postgres
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow


def stands_by_and_then_leads(cluster, node, heir):
    eventually(lambda: node.task("t").nodes == [heir.name, node.name])
    assert node.task("t").status == "standby"
    runs = len(node.said("ran"))
    node.hears_past(heir.says_again("ran").count)
    assert len(node.said("ran")) == runs

    heir.stop()
    node.leads()
    assert "Traceback" not in node.stderr
    assert violations(*cluster.wind_up()) == []


def test_a_node_paused_past_its_lease_cannot_renew_it_stands_by_and_can_lead_again(cluster):
    schedule = {"interval": "400ms"}  # With more frequent runs, their commits would renew it.
    node = cluster.start("a", lease="1s", schedule=schedule).ready()
    heir = cluster.start("b", schedule=schedule).ready()
    node.tell("freeze_before", "renew")
    node.await_freeze()
    heir.looks_for_the_dead()  # Until it has, the lease can still be renewed.
    assert heir.task("t").nodes == ["b"]
    node.resume()
    assert node.says("thawed").accepted is False
    stands_by_and_then_leads(cluster, node, heir)


def keeps_its_task(cluster, node, peer):
    node.leads()
    assert (peer.said("ran"), peer.task("t").nodes) == ([], ["a", "b"])
    assert node.ask("calls", "open_session") == 1
    assert violations(*cluster.wind_up()) == []


def test_a_node_that_holds_its_lock_keeps_its_tasks_through_a_pause_past_its_lease(cluster):
    node = cluster.start("a", lease="1s").ready()
    peer = cluster.start("b").ready()
    node.tell("freeze_before", "commit", 3)
    node.await_freeze()
    peer.looks_for_the_dead()
    node.resume()
    keeps_its_task(cluster, node, peer)


def test_a_job_that_holds_the_gil_for_three_leases_runs_once_and_costs_no_task(cluster):
    node = cluster.start("a", lease="1s").ready()
    peer = cluster.start("b").ready()
    node.ask("serve_jobs")
    with tasc.Client(cluster.url, namespace=cluster.namespace) as client:
        job = client.pool("p").queue("hold_the_gil", (3,))
        node.says("holding")
        peer.tell("serve_jobs")
        assert (job.result(PATIENCE), job.attempts) == (None, 1)
    assert (len(node.said("holding")), peer.said("holding")) == (1, [])
    keeps_its_task(cluster, node, peer)


def test_a_deposed_owner_with_no_heir_goes_on_from_the_committed_state(cluster):
    node = cluster.start("a").ready()
    peer = cluster.start("b", tasks=[]).ready()
    node.tell("freeze_before", "commit")
    node.await_freeze()
    peer.looks_for_the_dead()
    assert peer.task("t").nodes == []
    node.resume()
    assert node.says("thawed").accepted is False
    node.leads()
    assert violations(*cluster.wind_up()) == []


@on_postgres
@pytest.mark.parametrize("cut", ["hang_up", "go_silent"])
def test_a_node_cut_off_starts_no_run_stands_by_and_can_lead_again(cluster, proxy, cut):
    node = cluster.start("a", url=proxy.url, lease="1s").ready()
    heir = cluster.start("b", first=[["wait_one_lease"]]).ready()
    getattr(proxy, cut)()
    eventually(lambda: heir.task("t").nodes == ["b"])
    runs = len(node.said("ran"))
    heir.leads()
    assert len(node.said("ran")) <= runs + 1  # One may have been on its way to a worker.
    proxy.heal()
    stands_by_and_then_leads(cluster, node, heir)


@on_postgres
def test_a_blocked_event_loop_and_a_pool_full_of_blocked_calls_cost_no_lease(cluster):
    node = cluster.start("a", lease="2s").ready()
    peer = cluster.start("b", first=[["wait_one_lease"]]).ready()
    node.ask("block_everything", 100)
    node.says("blocked", more_than=100)

    def outlasts_a_lease():
        sessions = node.ask("calls", "open_session")
        node.performs("commit", times=100)  # They are 25 ms apart, and so span a lease.
        return "a" in peer.task("t").nodes and node.ask("calls", "open_session") == sessions

    # A stall of the whole machine may cost one session. The blocking lasts, and would cost each.
    eventually(outlasts_a_lease)
