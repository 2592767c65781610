"""The cluster protocol on a simulated network, with unsynchronized clocks."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.cab.view import build_view
from sprayerd.cluster.messages import NodeReport
from sprayerd.cluster.node import LEASE_S, REPORT_INTERVAL_S, ClusterNode
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.config.cab import BoomConfig
from sprayerd.core.events import OperatorCommand
from sprayerd.core.faults import Fault

SECTION_NAMES = ("left", "centre", "right")
TOTALS = {"covered_m2": 0.0, "sprayed_m2": 0.0, "unseen_m2": 0.0, "litres": 0.0}


class FakeSection:
    """A ClusterNode, and a fake daemon that executes its commands and enforces its lease."""

    instance_count = 0

    def __init__(self, name, index):
        FakeSection.instance_count += 1
        config = BoomConfig(sections=SECTION_NAMES, section=name, broker="b", username="u", password_file="p")
        run_id = FakeSection.instance_count
        self.cluster_node = ClusterNode(config, f"node {run_id}", f"job {1 / run_id:.9f}")
        self.now_s, self.connected = 1000.0 * (index % 2) + 7, True
        extent_m = index * 2.0, index * 2.0 + 1
        settings = "spot", True, "medium"
        self.status = SectionStatus(
            name, run_id, "", "disarmed", False, *settings, 8, 20, *extent_m, "..", 1, (), TOTALS, True, 100, 100
        )

    def update_status(self, **changes):
        self.status = replace(self.status, **changes)

    def execute_command(self, command):
        if command.action in ("arm", "disarm"):
            self.update_status(state=f"{command.action}ed")
        elif command.action == "set":
            self.update_status(sensitivity=command.sensitivity)
        elif command.action == "draw":
            self.update_status(tank_left_l=self.status.tank_left_l - command.litres)

    def issue_command(self, action, **details):
        self.execute_command(command := OperatorCommand(self.now_s, action, **details))
        self.cluster_node.announce_command(command, self.now_s)

    def receive_report(self, report):
        for command in self.cluster_node.receive_report(report, self.status, self.now_s):
            self.execute_command(command)

    def tick(self):
        self.now_s += REPORT_INTERVAL_S
        if self.cluster_node.update_lease(self.now_s).until_s < self.now_s:
            self.update_status(state="disarmed")
        for command in self.cluster_node.build_tank_draw_commands(self.status, self.now_s):
            self.execute_command(command)
        self.notices = self.cluster_node.update_notices(self.status, self.now_s)
        return NodeReport.model_validate_json(
            self.cluster_node.build_report(self.status, self.now_s, watching=False).model_dump_json()
        )

    def get_view(self):
        return build_view(self.cluster_node.get_slots(self.status, self.now_s), self.cluster_node.previous_totals)


class FakeClusterNetwork:
    def __init__(self):
        self.nodes = [FakeSection(name, index) for index, name in enumerate(SECTION_NAMES)]
        self.sent_reports = []
        self.advance_time(1)

    def advance_time(self, duration_s):
        for _ in range(round(duration_s / REPORT_INTERVAL_S)):
            reports = [(node, node.tick()) for node in self.nodes]
            for report in (report for node, report in reports if node.connected):
                self.sent_reports.append(report)
                for node in self.nodes:
                    if node.connected:
                        node.receive_report(report)

    @property
    def armed(self):
        return [node.status.armed for node in self.nodes]


@pytest.fixture
def network():
    network = FakeClusterNetwork()
    network.nodes[0].issue_command("arm")
    network.advance_time(3)
    assert network.armed == [True] * 3
    return network


@pytest.mark.parametrize(("disconnected_index", "armed"), [(0, [False] * 3), (1, [True, False, True])])
def test_disconnection_disarms_within_the_lease_and_reconnection_does_not_arm(network, disconnected_index, armed):
    network.nodes[disconnected_index].connected = False
    network.advance_time(LEASE_S + REPORT_INTERVAL_S)
    assert network.armed == armed
    assert network.nodes[2].notices[Fault.SECTION_LOST] == SECTION_NAMES[disconnected_index]
    network.nodes[disconnected_index].connected = True
    network.advance_time(3)
    assert network.armed == armed
    assert network.nodes[2].notices == ({Fault.SECTION_DISARMED: "centre"} if disconnected_index else {})


def test_a_short_outage_does_not_disarm(network):
    network.nodes[0].connected = False
    network.advance_time(0.4)
    network.nodes[0].connected = True
    network.advance_time(2)
    assert network.armed == [True] * 3


def test_an_expired_arm_is_ignored():
    network = FakeClusterNetwork()
    network.nodes[0].issue_command("arm")
    delayed_report = network.nodes[0].tick()
    del network.nodes[0]
    network.advance_time(LEASE_S + REPORT_INTERVAL_S)
    network.nodes[0].receive_report(delayed_report)
    assert not network.nodes[0].status.armed


@pytest.mark.parametrize("receiver_index", [1, 2], ids=["third section", "disarming section"])
def test_a_delayed_arm_does_not_override_a_later_disarm(receiver_index):
    left, _, right = nodes = FakeClusterNetwork().nodes
    left.issue_command("arm")
    delayed_report = left.tick()
    right.issue_command("disarm")
    receiver = nodes[receiver_index]
    receiver.receive_report(right.tick())
    receiver.receive_report(delayed_report)
    assert not receiver.status.armed


def test_arm_immediately_after_disarm_propagates_to_every_section(network):
    network.nodes[0].issue_command("disarm")
    network.advance_time(REPORT_INTERVAL_S)
    network.nodes[1].issue_command("arm")
    network.advance_time(2)
    assert network.armed == [True] * 3


@pytest.mark.parametrize("setting_count", [0, 40])
def test_disarm_is_retransmitted_until_acknowledged(network, setting_count):
    left, _, right = network.nodes
    right.connected = False
    left.issue_command("disarm")
    for _ in range(setting_count):
        left.issue_command("set", sensitivity="low")
    network.advance_time(5)
    right.update_status(state="armed")  # a section with a master switch ignores the lease
    right.receive_report(left.tick())
    assert not right.status.armed
    right.connected = True
    network.advance_time(1)
    assert left.tick().orders == ()


def test_restarted_section_stays_disarmed_and_its_totals_are_preserved():
    network = FakeClusterNetwork()
    network.nodes[1].update_status(totals=TOTALS | {"litres": 5.0})
    network.nodes[0].issue_command("arm")
    network.advance_time(0.2)
    job_id = network.nodes[0].cluster_node.job_id
    network.nodes[1] = FakeSection("centre", 1)
    network.advance_time(3)
    assert network.armed == [True, False, True]
    assert {node.cluster_node.job_id for node in network.nodes} == {job_id} != {None}
    view = network.nodes[0].get_view()
    assert (view["state"], view["commanded_l"]) == ("partly armed", 5)


def test_litres_are_metered_only_if_every_section_has_a_meter(network):
    for node in network.nodes:
        assert not network.nodes[0].get_view()["is_metered"]
        node.update_status(is_metered=True)
        network.advance_time(0.5)
    assert network.nodes[0].get_view()["is_metered"]


def test_sections_draw_from_a_shared_tank(network):
    for node, litres in zip(network.nodes, (1.0, 2.0, 4.0), strict=True):
        node.update_status(totals=TOTALS | {"litres": litres}, tank_left_l=100 - litres)
    network.advance_time(3)
    assert [node.status.tank_left_l for node in network.nodes] == [93] * 3


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [({"left_m": 0.5}, "centre is not right of left"), ({"mode": "broadcast"}, "mode"), ({"name": "x"}, "x is not in")],
)
def test_inconsistent_sections_raise_the_alarm(network, change, expected_text):
    network.nodes[1].update_status(**change)
    network.advance_time(2)
    assert expected_text in network.nodes[0].notices[Fault.SECTIONS_DISAGREE]


def test_two_daemons_with_one_name_raise_the_alarm_and_count_once(network):
    network.nodes[1].update_status(totals=TOTALS | {"litres": 5.0})
    network.nodes.append(FakeSection("centre", 1))
    network.advance_time(2)
    assert network.nodes[0].notices[Fault.SECTIONS_DISAGREE] == "2 daemons are named centre"
    assert network.nodes[0].get_view()["commanded_l"] == 5


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["arm", "disarm", "disconnect", "reconnect", "restart"]), st.integers(0, 2), st.integers(0, 6)
    ),
    max_size=12,
)


@given(STEPS, st.integers(0, 2), st.integers(0, 1000))
def test_disarm_reaches_all_nodes_and_replayed_reports_do_not_arm(steps, disarming_index, replay_offset):
    network = FakeClusterNetwork()
    for action, index, tick_count in steps:
        if action == "restart":
            network.nodes[index] = FakeSection(SECTION_NAMES[index], index)
        elif action in ("disconnect", "reconnect"):
            network.nodes[index].connected = action == "reconnect"
        else:
            network.nodes[index].issue_command(action)
        network.advance_time(tick_count * REPORT_INTERVAL_S)
    network.nodes[disarming_index].connected = True
    network.nodes[disarming_index].issue_command("disarm")
    network.advance_time(REPORT_INTERVAL_S)
    assert not any(node.status.armed for node in network.nodes if node.connected)
    network.advance_time(LEASE_S)
    assert not any(network.armed)
    for node in network.nodes:
        node.connected = True
    network.advance_time(1)
    for report in network.sent_reports[replay_offset % len(network.sent_reports) :]:
        for node in network.nodes:
            node.receive_report(report)
            assert not node.status.armed


def set_area(section, covered_m2, **changes):
    section.update_status(totals=TOTALS | {"covered_m2": covered_m2, "driven_m2": covered_m2}, **changes)


def list_covered_m2(network):
    return [round(10_000 * node.get_view()["covered_ha"]) for node in network.nodes if node.connected]


def test_a_restarted_section_shows_the_same_totals_as_its_neighbours(network):
    for index, node in enumerate(network.nodes):
        set_area(node, 10**index, job_id=f"first {index}")
    network.advance_time(1)
    network.nodes[2].connected = False
    for restart_count in (1, 2):
        network.nodes[1] = FakeSection("centre", 1)
        set_area(network.nodes[1], 1000, job_id=f"restart {restart_count}")
        network.advance_time(2)
        assert list_covered_m2(network) == [111 + 1000 * restart_count] * 2


def test_only_sections_on_the_same_cab_job_count(network):
    for node in network.nodes:
        set_area(node, 100, job_id="configured")
    network.advance_time(1)
    for expected_m2, node in zip(([1, 200, 200], [2, 2, 100], [3, 3, 3]), network.nodes, strict=True):
        node.cluster_node.begin_job("north")
        set_area(node, 1, job_id="north", job_signature="north:1", run=node.status.run + 0.5)
        network.advance_time(1)
        assert list_covered_m2(network) == expected_m2
        assert (node.notices.get(Fault.SECTIONS_DISAGREE) == "their job differs") == (expected_m2 != [3, 3, 3])
