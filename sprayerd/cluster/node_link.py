"""Connects the cluster node to the MQTT broker and to the local daemon."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from paho.mqtt.client import MQTTMessageInfo
from pydantic import ValidationError

from sprayerd.cab.camera_images import VIEWER_TIMEOUT_S, CameraImageRenderer
from sprayerd.cluster.broker import BrokerConnection
from sprayerd.cluster.cluster_state import ClusterState, get_state_path, load_cluster_state, save_cluster_state
from sprayerd.cluster.messages import MAX_CAMERAS, MAX_PAYLOAD_BYTES, NodeReport
from sprayerd.cluster.node import REPORT_INTERVAL_S, SETTLING_S, ClusterNode
from sprayerd.cluster.section_outages import SectionOutageTracker
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.config.cab import BoomConfig
from sprayerd.core.events import OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import Lease, Notices

RETRY_S = 0.5
SAVE_INTERVAL_S = 1.0
FIRST_CONNECTION_TIMEOUT_S = 2.0
INVALID_REPORT_HOLD_S = 2.0
# Images share the network with lease renewals, so they are dropped above this round-trip time.
MAX_IMAGE_ROUND_TRIP_S = 0.15


class NodeLink:
    def __init__(
        self,
        config: BoomConfig,
        renew_lease: Callable[[Lease], None],
        execute_command: Callable[[OperatorCommand], None],
        store_image: Callable[[str, int, bytes], None],
    ) -> None:
        job_id = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}"
        self.node = ClusterNode(config, secrets.token_hex(6), job_id)
        self.notices: Notices = {}
        self.outage_tracker = SectionOutageTracker()
        self.last_viewed_s = -math.inf  # last request from the local page
        self._config, self._renew_lease, self._execute_command, self._store_image = (
            config,
            renew_lease,
            execute_command,
            store_image,
        )
        self._loop = asyncio.get_running_loop()
        self.job_handlers: dict[str, Callable[[bytes], None]] = {}  # by the kind of message
        self.section_names = config.sections
        self._run_count = 0
        self._image_topics = {
            f"picture/{name}/{camera + 1}": (name, camera)
            for name in config.sections
            for camera in range(MAX_CAMERAS)
            if name != config.section
        }
        self._get_local_section: Callable[[], SectionStatus | None] = lambda: None
        self._last_section: SectionStatus | None = None
        self._broker: BrokerConnection | None = None
        self._is_subscribed_to_images = False
        self._image_publications: dict[int, MQTTMessageInfo] = {}
        self._start_s, self._invalid_report_s, self._error_message = time.monotonic(), -math.inf, ""

    async def run(
        self, get_local_section: Callable[[], SectionStatus | None], image_renderer: CameraImageRenderer
    ) -> None:
        self._get_local_section = get_local_section
        await asyncio.gather(self._maintain_connection(), self._run_report_loop(image_renderer), self._persist_state())

    def begin_run(self, cab_job_id: str) -> None:
        """The outages so far belong to the previous run's recording. If its job continues, they are restored."""
        self.node.begin_job(cab_job_id)
        self.outage_tracker = SectionOutageTracker()
        self._run_count += 1

    def publish_job_message(self, kind: str, payload: bytes, section_name: str = "") -> None:
        """Send to the named section, or to all. The message is lost if the broker is not connected."""
        if self._broker and self._broker.is_connected:
            self._broker.publish(f"jobs/{kind}/" + (f"to/{section_name}" if section_name else "all"), payload)

    def announce_command(self, command: OperatorCommand, section_name: str = "") -> None:
        self.node.announce_command(command, time.monotonic(), section_name)
        self._publish_report(time.monotonic(), allow_stale=command.action == "disarm")

    def publish_image(self, camera: int, jpeg: bytes) -> None:
        previous, has_viewer = self._image_publications.get(camera), self.node.has_remote_viewer(time.monotonic())
        is_sent = previous is None or previous.rc or previous.is_published()
        if self._broker and has_viewer and is_sent and self.node.round_trip_s < MAX_IMAGE_ROUND_TRIP_S:
            self._image_publications[camera] = self._broker.publish(
                f"picture/{self._config.section}/{camera + 1}", jpeg
            )

    async def _maintain_connection(self) -> None:
        while True:
            try:
                self._broker = await asyncio.to_thread(
                    BrokerConnection, self._config, self.node.node_id, self._on_message
                )
                self._error_message = await asyncio.to_thread(self._broker.run)
            except (OSError, SprayerError) as error:
                self._error_message = str(error)
            self._broker, self._is_subscribed_to_images, self._image_publications = None, False, {}
            self.node.mark_disconnected()
            self._renew_lease(self.node.update_lease(time.monotonic()))
            await asyncio.sleep(RETRY_S)

    async def _run_report_loop(self, image_renderer: CameraImageRenderer) -> None:
        while True:
            now_s, node = time.monotonic(), self.node
            self._publish_report(now_s)
            self._renew_lease(node.update_lease(now_s))
            if node.has_remote_viewer(now_s):
                image_renderer.last_viewed_s = now_s
            if local_section := self._get_local_section():
                for command in node.build_tank_draw_commands(local_section, now_s):
                    self._execute_command(command)
                if node.is_linked(now_s):  # otherwise the others may be running and counting their own ground
                    self.outage_tracker.update(node.get_slots(local_section, now_s), local_section, now_s)
                self.notices = self._get_link_notices(now_s) | node.update_notices(local_section, now_s)
            await asyncio.sleep(REPORT_INTERVAL_S)

    async def _persist_state(self) -> None:
        while True:
            await asyncio.sleep(SETTLING_S)  # until the online sections have reported
            if local_section := self._get_local_section():
                await self._persist_run(local_section)

    async def _persist_run(self, local_section: SectionStatus) -> None:
        path, node, tracker = get_state_path(self._config, local_section.cab_job_id), self.node, self.outage_tracker
        run_count = self._run_count
        saved_state = await asyncio.to_thread(load_cluster_state, path, local_section.job_id)
        if saved_state and run_count == self._run_count:
            node.restore_sections(saved_state.sections, saved_state.retired_totals)
            tracker.restore_areas(saved_state.ended_outages_m2, saved_state.ongoing_outages_m2, saved_state.sections)
        while run_count == self._run_count:
            ended_m2, ongoing_m2 = tracker.split_areas_m2()
            state = ClusterState(
                job_id=local_section.job_id,
                sections=node.list_other_sections(),
                retired_totals=node.retired_totals,
                ended_outages_m2=ended_m2,
                ongoing_outages_m2=ongoing_m2,
            )
            if state != saved_state:
                with suppress(OSError):  # the daemon reports an unwritable state directory as `state_not_saved`
                    await asyncio.to_thread(save_cluster_state, path, state)
                    saved_state = state
            await asyncio.sleep(SAVE_INTERVAL_S)

    def _get_link_notices(self, now_s: float) -> Notices:
        if not self.node.is_linked(now_s):
            is_starting = not self._error_message and now_s - self._start_s < FIRST_CONNECTION_TIMEOUT_S
            return {} if is_starting else {Fault.BROKER_LOST: self._error_message or "no messages are received"}
        self._error_message, self._start_s = "", -math.inf
        if now_s - self._invalid_report_s < INVALID_REPORT_HOLD_S:
            return {Fault.SECTIONS_DISAGREE: "a report cannot be read; install the same release on every section"}
        return {}

    def _publish_report(self, now_s: float, *, allow_stale: bool = False) -> None:
        local_section = self._get_local_section()
        self._last_section = local_section or self._last_section
        if not (self._last_section and (local_section or allow_stale)):
            return
        has_viewer = now_s - self.last_viewed_s < VIEWER_TIMEOUT_S
        report = self.node.build_report(self._last_section, now_s, watching=has_viewer)
        if self._broker and self._broker.is_connected:
            self._broker.publish(f"report/{self._config.section}", report.model_dump_json().encode())
            if has_viewer != self._is_subscribed_to_images:
                self._is_subscribed_to_images = has_viewer
                self._broker.set_subscription("picture/+/+", enabled=has_viewer)

    def _on_message(self, topic: str, payload: bytes) -> None:
        """Runs on the network thread, so that a message flood causes backpressure instead of queueing here."""
        if topic in self._image_topics:
            if len(payload) <= MAX_PAYLOAD_BYTES:
                self._store_image(*self._image_topics[topic], payload)
        elif topic.startswith("gone/"):
            self._loop.call_soon_threadsafe(self._on_peer_offline, payload[:64].decode(errors="replace"))
        elif topic.startswith("jobs/"):
            if handler := self.job_handlers.get(topic.split("/")[1]):
                self._loop.call_soon_threadsafe(handler, payload)
        elif topic.startswith("report/"):
            with suppress(ValidationError):
                self._loop.call_soon_threadsafe(
                    self._on_report, NodeReport.model_validate_json(payload[:MAX_PAYLOAD_BYTES])
                )
                return
            self._invalid_report_s = time.monotonic()

    def _on_peer_offline(self, node_id: str) -> None:
        self.node.mark_offline(node_id)
        self._renew_lease(self.node.update_lease(time.monotonic()))

    def _on_report(self, report: NodeReport) -> None:
        now_s = time.monotonic()
        commands = self.node.receive_report(report, self._get_local_section(), now_s)
        # The daemon must have a lease before it arms, and must disarm before a lease that needs no grant.
        for command in commands:
            if command.action == "arm":
                self._renew_lease(self.node.update_lease(now_s))
            self._execute_command(command)
        if report.grants:
            self._renew_lease(self.node.update_lease(now_s))
