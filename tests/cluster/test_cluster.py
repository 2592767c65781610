"""Three daemons on a real Mosquitto, with TLS and a password. benchmarks/cab_boom.py times the same failures."""

import os
import signal
import time
from operator import itemgetter

import pytest
import trustme
from paho.mqtt import publish, subscribe

from hil.bench.cab import PASSWORD, USERNAME, ClusterHarness, Mosquitto, suspend_processes, wait_until
from sprayerd.cluster.node import SETTLING_S
from sprayerd.cluster.node_link import SAVE_INTERVAL_S
from sprayerd.export.job_time_series import JobTimeSeries
from sprayerd.recording.reader import RecordingReader

pytestmark = pytest.mark.usefixtures("needs_mosquitto")


# The tests with their own daemons come first: together with those of `shared_boom` they would saturate two cores.
def test_wired_master_switch_controls_boom_and_own_section_after_broker_loss(tmp_path):
    with ClusterHarness(tmp_path, wired=["left"]) as boom:
        wait_until(
            lambda: "master switch of section left is off" in str(boom.right.post_command("arm").body), "the rejection"
        )
        for switch in (1, 0, 1):
            boom.left.valves.set_contacts(switch)
            for section in boom.sections:
                section.valves.wait_open(None if switch else [])
        time.sleep(2 * SETTLING_S)  # until the job ID has propagated
        boom.broker.kill()
        for section in (boom.centre, boom.right):
            section.valves.wait_closed()
        wait_until(lambda: "broker_lost" in boom.left.get_fault_codes(), "the fault")
        assert boom.left.armed
        assert boom.left.send_command("status")["alarm"]
        boom.left.valves.set_contacts(0)
        boom.left.valves.wait_closed()
        for section in boom.sections:
            section.stop()
    jobs = [JobTimeSeries(RecordingReader(path)) for path in tmp_path.glob("*/jobs/*.mcap")]
    assert sorted(series.job.section for series in jobs) == ["centre", "left", "right"]
    assert len({series.boom_job_id for series in jobs} - {""}) == 1 and all(series.boom_job_id for series in jobs)


def test_invalid_credentials_are_reported_and_reloaded_without_a_restart(start_sprayer, tmp_path):
    with Mosquitto(tmp_path, client_certificates=True) as broker:
        broker.authority.issue_cert("left").private_key_and_cert_chain_pem.write_to_path(tmp_path / "left.pem")
        credential_paths = {key: str(tmp_path / f"client-{key}") for key in ("ca_file", "password_file")}
        credential_paths |= dict.fromkeys(["certificate_file", "key_file"], str(tmp_path / "left.pem"))
        sprayer = start_sprayer(
            boom={"name": "other", "sections": ["left", "right"], "section": "left"} | broker.table | credential_paths
        )
        sprayer.wait_for_page()

        def wait_for_broker_error(expected_text):
            wait_until(
                lambda: expected_text in sprayer.get_displayed_faults().get("broker_lost", {}).get("detail", ""),
                expected_text,
            )
            assert sprayer.post_command("arm").status == 409

        wait_for_broker_error("client-password_file")
        (tmp_path / "client-password_file").write_text("wrong")
        trustme.CA().cert_pem.write_to_path(credential_paths["ca_file"])
        wait_for_broker_error("is not trusted")
        broker.authority.cert_pem.write_to_path(credential_paths["ca_file"])
        wait_for_broker_error("not authorized")
        (tmp_path / "client-password_file").write_text(PASSWORD)
        wait_until(lambda: "section_lost" in sprayer.get_fault_codes(), "a connection, with the other section offline")
        assert sprayer.post_command("arm").json["state"] == "partly armed"
        tls = {"ca_certs": credential_paths["ca_file"], "certfile": credential_paths["certificate_file"]}
        auth = {"username": USERNAME, "password": PASSWORD}
        report = subscribe.simple("#", hostname="127.0.0.1", port=broker.port, auth=auth, tls=tls)
        assert (report.topic, report.retain) == ("sprayerd/other/report/left", False)


@pytest.fixture(scope="module")
def shared_boom(tmp_path_factory):
    with ClusterHarness(tmp_path_factory.mktemp("boom")) as boom:
        yield boom


@pytest.fixture
def boom(shared_boom):
    shared_boom.wait_until_connected()
    # A Disarm that is still in transit would cancel the test's Arm, so send one only if its arrival can be observed.
    if armed_sections := [section for section in shared_boom.sections if section.armed]:
        armed_sections[0].send_command("disarm")
    shared_boom.wait_closed()
    return shared_boom


def test_three_daemons_show_as_one_boom(boom):
    boom.arm(origin=boom.left)
    wait_until(
        lambda: [section["nozzles"] for section in boom.right.get_view()["sections"]] == ["s" * 8] * 3, "24 nozzles"
    )
    assert [section["name"] for section in boom.right.get_view()["sections"]] == ["left", "centre", "right"]
    assert boom.right.get_view()["state"] == "armed"
    wait_until(
        lambda: all(section["cameras"][0] for section in boom.right.get_view()["sections"]), "three camera images"
    )
    assert boom.right.request("/api/picture/1/1").body.startswith(b"\xff\xd8")

    boom.centre.post_command("set", sensitivity=6, min_weed_mm=5)
    get_settings = itemgetter("sensitivity", "min_weed_mm")
    wait_until(
        lambda: {get_settings(section.send_command("status")) for section in boom.sections} == {(6, 5)}, "the settings"
    )
    boom.centre.set_camera("dead")
    assert wait_until(lambda: boom.left.get_displayed_faults().get("camera_lost"), "the fault")["sections"] == [
        "centre"
    ]
    boom.centre.set_camera("green")

    boom.right.post_command("disarm")
    boom.wait_closed()

    def sum_litres():
        return sum(section.send_command("status")["totals"]["litres"] for section in boom.sections)

    wait_until(lambda: boom.left.get_view()["commanded_l"] == pytest.approx(sum_litres()), "the sum of the litres")
    for section in boom.sections:
        wait_until(
            lambda section=section: section.send_command("status")["tank_left_l"] == pytest.approx(100 - sum_litres()),
            "one tank",
        )


def test_commands_propagate_to_every_section(boom):
    boom.centre.send_command("arm")
    for section in boom.sections:
        section.valves.wait_open()
    assert boom.right.run_cli("valves", "off").returncode == 0
    boom.wait_closed()


def test_disarm_propagates_after_its_service_process_is_killed(boom):
    boom.arm(origin=boom.left)
    service_pid = boom.right.send_command("status")["service_pid"]
    with suspend_processes(service_pid):
        boom.right.send_command("disarm")
        os.kill(service_pid, signal.SIGKILL)
    boom.wait_closed()


def test_an_arm_delayed_in_the_broker_does_not_override_a_later_disarm(boom):
    with suspend_processes(boom.broker.process.pid):
        boom.left.send_command("arm")
        time.sleep(0.1)
        boom.right.send_command("disarm")
        disarmed_s = time.monotonic()
    boom.wait_closed()
    assert not boom.right.valves.list_on_edges(disarmed_s)


def test_a_killed_section_is_reported_and_the_others_stay_armed(boom):
    boom.arm(origin=boom.left)
    boom.right.process.kill()
    assert wait_until(lambda: boom.left.get_displayed_faults().get("section_lost"), "the alarm")["detail"] == "right"
    assert boom.left.get_section_states() == ["armed", "armed", "lost"]
    assert "cannot start armed" in boom.right.run_cli("run", "--arm").stderr
    boom.right.start()
    wait_until(lambda: "section_disarmed" in boom.left.get_displayed_faults(), "the section to reconnect")
    assert boom.left.get_section_states() == ["armed", "armed", "disarmed"]
    boom.arm(origin=boom.left)


def test_a_restarted_section_keeps_the_totals_of_a_dead_one(boom):
    boom.arm(origin=boom.left)
    wait_until(lambda: boom.right.send_command("status")["totals"]["litres"] > 0.05, "the section to spray")
    boom.left.send_command("disarm")
    boom.wait_closed()
    time.sleep(SAVE_INTERVAL_S + 0.5)
    expected_l = sum(section.send_command("status")["totals"]["litres"] for section in boom.sections)
    for section in (boom.right, boom.left):
        section.process.kill()
        section.process.wait()
    boom.left.start()
    boom.left.wait_for_page()
    wait_until(lambda: boom.left.get_view()["commanded_l"] == pytest.approx(expected_l), "the litres of all sections")
    boom.right.start()
    boom.wait_until_connected()
    assert boom.left.get_view()["commanded_l"] == pytest.approx(expected_l)


def test_losing_the_arming_node_disarms_the_boom(boom):
    boom.arm(origin=boom.left)
    os.kill(boom.left.send_command("status")["service_pid"], signal.SIGKILL)
    boom.wait_closed()
    assert all("boom_lapsed" in section.get_fault_codes() for section in boom.sections)
    wait_until(lambda: "service_lost" not in boom.left.get_fault_codes(), "the service to restart")
    boom.wait_until_connected()
    boom.centre.post_command("disarm")
    wait_until(lambda: "boom_lapsed" not in boom.left.get_displayed_faults(), "the fault to clear")


@pytest.mark.parametrize("failure", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"])
def test_broker_loss_disarms_until_the_operator_rearms(boom, failure):
    boom.arm(origin=boom.left)
    boom.broker.process.send_signal(failure)
    boom.wait_closed()
    closed_s = time.monotonic()
    wait_until(lambda: "broker_lost" in boom.left.get_displayed_faults(), "the fault")
    assert "no link" in boom.left.post_command("arm").json["error"]
    if failure == signal.SIGKILL:
        boom.broker.start()
    else:
        boom.broker.process.send_signal(signal.SIGCONT)
    boom.wait_until_connected()
    assert boom.left.get_section_states() == ["disarmed"] * 3
    assert not any(section.valves.list_on_edges(closed_s) for section in boom.sections)


def test_malformed_messages_are_reported_and_do_not_disarm(boom):
    boom.arm(origin=boom.left)
    topics = [f"sprayerd/boom/{topic}" for topic in ("report/left", "gone/left", "picture/left/99")]
    malformed_messages = [
        (topic, payload) for topic in topics for payload in (b"\xff", b"[" * 300_000, b'{"version":2}')
    ]
    credentials = {
        "auth": {"username": USERNAME, "password": PASSWORD},
        "tls": {"ca_certs": boom.broker.table["ca_file"]},
    }
    publish.multiple(malformed_messages, "127.0.0.1", boom.broker.port, **credentials)
    assert (
        "cannot be read"
        in wait_until(lambda: boom.left.get_displayed_faults().get("sections_disagree"), "the fault")["detail"]
    )
    assert boom.left.get_section_states() == ["armed"] * 3
