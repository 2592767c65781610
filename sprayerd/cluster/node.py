"""The cluster protocol's state machine for one section, with no I/O and no clock.

The section at which the operator arms grants the others a lease, by echoing their latest timestamps. A lease runs
from that timestamp, so clocks need no synchronization, and a delayed, retained or replayed message cannot arm.
The echoes also order Arm against Disarm, and acknowledge a Disarm, which is repeated until every section has it.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from sprayerd.cab.view import SectionSlot
from sprayerd.cluster.messages import COMMAND_FIELDS, MAX_COMMANDS, NodeCommand, NodeReport
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.config.cab import MAX_SECTIONS, BoomConfig
from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.events import OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.core.spray_settings import SETTING_NAMES
from sprayerd.ipc.service_messages import Lease, Notices

REPORT_INTERVAL_S = 0.1
LEASE_S = 0.8
PEER_TIMEOUT_S = 0.7
COMMAND_REPEAT_S = 1.0
# Time allowed for peer discovery and command propagation.
SETTLING_S = 0.6
TANK_DRAW_INTERVAL_S = 1.0
MAX_PEERS = 4 * MAX_SECTIONS
MAX_RETIRED_COUNT = 100  # keeps a report under its size limit


@dataclass
class _PeerNode:
    report: NodeReport
    last_received_s: float
    last_command_number: int = 0


def _is_same_job(previous: SectionStatus, current: SectionStatus) -> bool:
    return previous.run == current.run or previous.job_id == current.job_id != ""


def _clear_totals(section: SectionStatus) -> SectionStatus:
    return replace(section, totals=CoverageTotals().to_dict(), outages_m2={})


class ClusterNode:
    def __init__(self, config: BoomConfig, node_id: str, new_job_id: str) -> None:
        self.node_id = node_id
        self.job_id: str | None = None
        self.catalog_digest = ""
        # The last totals of each configured job that a section has left by restarting, by section name and job ID.
        self.retired_totals: dict[str, dict[str, float]] = {}
        self._cab_job_id = ""
        self.round_trip_s = 0.0
        self._config, self._new_job_id = config, new_job_id
        self._peers: dict[str, _PeerNode] = {}
        self._sections: dict[str, SectionStatus] = {}  # last received status of each other section
        self._linked_from_s, self._linked_until_s = math.inf, -math.inf
        self._grants: dict[str, float] = {}  # lease expiry, by the ID of each node that armed this section
        self._recent_commands: deque[tuple[NodeCommand, float]] = deque(maxlen=MAX_COMMANDS - 1)
        self._disarm_command: NodeCommand | None = None  # separate, so that later commands cannot evict it
        self._unacknowledged: set[str] = set()  # sections that have not acknowledged `_disarm_command`
        self.disarmed_s = -math.inf  # when the last Disarm was announced or received
        self._command_number = 0
        self._pending_draw_l, self._last_draw_s = 0.0, -math.inf
        self._fault_start_s: dict[tuple[Fault, str], float] = {}

    @property
    def has_pending_disarm(self) -> bool:
        return bool(self._unacknowledged)

    @property
    def previous_totals(self) -> Counter[str]:
        totals = Counter[str]()
        for retired in self.retired_totals.values():
            totals.update(retired)
        return totals

    def begin_job(self, cab_job_id: str) -> None:
        """From now on, only sections that have loaded the same job count in the totals."""
        if cab_job_id != self._cab_job_id:
            self._cab_job_id, self.retired_totals = cab_job_id, {}
            self._sections = {
                name: section if section.cab_job_id == cab_job_id else _clear_totals(section)
                for name, section in self._sections.items()
            }

    def list_online_reports(self, now_s: float) -> list[NodeReport]:
        return [peer.report for peer in self._list_online_peers(now_s)]

    def is_linked(self, now_s: float) -> bool:
        return now_s < self._linked_until_s

    def has_remote_viewer(self, now_s: float) -> bool:
        return any(peer.report.watching for peer in self._list_online_peers(now_s))

    def announce_command(self, command: OperatorCommand, now_s: float, section_name: str = "") -> None:
        """Queue a local operator command, issued at `command.at_s`, for the named section or all the others."""
        if command.action == "disarm":
            self._grants.clear()
            self._recent_commands.clear()
            self.disarmed_s = now_s
        elif now_s - command.at_s > COMMAND_REPEAT_S:
            return
        elif command.action == "arm":
            self._grants[self.node_id] = self._linked_until_s
            self._unacknowledged.clear()
        elif command.action == "refill":
            self._pending_draw_l = 0.0
        self._command_number += 1
        fields = {key: getattr(command, key) for key in COMMAND_FIELDS}
        reports = self.list_online_reports(now_s)
        recipients = tuple(report.speaker for report in reports if section_name in ("", report.section.name))
        node_command = NodeCommand(number=self._command_number, to=recipients, **fields)
        if command.action == "disarm":
            self._disarm_command = node_command
            self._unacknowledged = set(self._config.sections) - {self._config.section}
        else:
            self._recent_commands.append((node_command, now_s + COMMAND_REPEAT_S))

    def build_report(self, local_section: SectionStatus, now_s: float, *, watching: bool) -> NodeReport:
        commands = [self._disarm_command] if self._disarm_command and self._unacknowledged else []
        commands += [node_command for node_command, until_s in self._recent_commands if now_s < until_s]
        if self.job_id is None and now_s - self._linked_from_s > SETTLING_S:
            self.job_id = self._new_job_id
        offline_slots = [slot for slot in self.get_slots(local_section, now_s) if not slot.is_online]
        return NodeReport(
            speaker=self.node_id,
            stamp_s=now_s,
            echoes={peer.report.speaker: peer.report.stamp_s for peer in self._list_online_peers(now_s)},
            grants=local_section.armed and self.node_id in self._grants,
            orders=tuple(commands),
            job_id=self.job_id,
            watching=watching,
            section=local_section,
            offline_sections=tuple(slot.section for slot in offline_slots if slot.section),
            retired_totals=dict(list(self.retired_totals.items())[-MAX_RETIRED_COUNT:]),
            catalog_digest=self.catalog_digest,
        )

    def receive_report(
        self, report: NodeReport, local_section: SectionStatus | None, now_s: float
    ) -> list[OperatorCommand]:
        """Return the commands to execute. `local_section` is None while the daemon is unresponsive."""
        if report.speaker == self.node_id:
            self._receive_local_report(report.stamp_s, now_s)
            return []
        peer = self._peers.setdefault(report.speaker, _PeerNode(report, now_s))
        if report.stamp_s < peer.report.stamp_s:
            return []
        peer.report, peer.last_received_s = report, now_s
        if len(self._peers) > MAX_PEERS:
            del self._peers[min(self._peers, key=lambda node_id: self._peers[node_id].last_received_s)]
        is_member = report.section.name in self._config.sections and report.section.name != self._config.section
        if is_member:
            self._store_section(report.section)
            if report.section.cab_job_id == self._cab_job_id:
                self.restore_sections(report.offline_sections, report.retired_totals)
            self.job_id = min(filter(None, (self.job_id, report.job_id)), default=None)
        echo_s = report.echoes.get(self.node_id, -math.inf)
        if echo_s > self.disarmed_s:
            self._unacknowledged.discard(report.section.name)
        until_s = min(echo_s, now_s) + LEASE_S
        commands = []
        for node_command in report.orders:
            is_addressed = local_section and is_member and self.node_id in node_command.to and now_s < until_s
            if node_command.number > peer.last_command_number and (node_command.action == "disarm" or is_addressed):
                if node_command.action in ("arm", "prime") and echo_s <= self.disarmed_s:
                    break  # the sender withdraws it on receiving the Disarm, or repeats it if the Arm came later
                peer.last_command_number = node_command.number
                commands += self._apply_command(node_command, report, local_section, now_s)
        if report.grants and report.speaker in self._grants:
            self._grants[report.speaker] = until_s
        return commands

    def mark_offline(self, node_id: str) -> None:
        """Expire the reports and the grant of `node_id`, which has disconnected from the broker."""
        if node_id in self._peers:
            self._peers[node_id].last_received_s = -math.inf
        if node_id in self._grants:
            self._grants[node_id] = -math.inf

    def mark_disconnected(self) -> None:
        self._linked_until_s = -math.inf
        for node_id in (self.node_id, *self._peers):
            self.mark_offline(node_id)

    def update_lease(self, now_s: float) -> Lease:
        """Drop expired grants and return the lease. With no grants, it depends only on the broker link."""
        until_s = min(self._linked_until_s, max(self._grants.values(), default=math.inf))
        self._grants = {node_id: end_s for node_id, end_s in self._grants.items() if now_s < end_s}
        online_sections = (peer.report.section for peer in self._list_online_peers(now_s))
        return Lease(until_s, next((section.name for section in online_sections if section.switched_off), ""))

    def build_tank_draw_commands(self, local_section: SectionStatus, now_s: float) -> list[OperatorCommand]:
        """Subtract the litres that other sections have sprayed from the shared tank."""
        if now_s < self._last_draw_s + TANK_DRAW_INTERVAL_S or not self._pending_draw_l:
            return []
        litres, self._pending_draw_l, self._last_draw_s = self._pending_draw_l, 0.0, now_s
        return [OperatorCommand(now_s, "draw", litres=litres)] if local_section.tank_l else []

    def get_slots(self, local_section: SectionStatus, now_s: float) -> list[SectionSlot]:
        sections = self._sections | {local_section.name: local_section}
        online_names = {local_section.name, *(peer.report.section.name for peer in self._list_online_peers(now_s))}
        return [SectionSlot(name, sections.get(name), name in online_names) for name in self._config.sections]

    def list_other_sections(self) -> list[SectionStatus]:
        return [section for section in self._sections.values() if section.cab_job_id == self._cab_job_id]

    def restore_sections(
        self, sections: Iterable[SectionStatus], retired_totals: Mapping[str, dict[str, float]]
    ) -> None:
        """Merge what was stored before a restart, or what a peer has cached. A later status takes precedence."""
        for key, totals in retired_totals.items():
            self._retire_totals(key, totals)
        for stored in sections:
            is_peer = stored.name in self._config.sections and stored.name != self._config.section
            if not is_peer or stored.cab_job_id != self._cab_job_id:
                continue
            current = self._sections.setdefault(stored.name, stored)
            if current.cab_job_id != self._cab_job_id or _is_same_job(stored, current):
                if stored.totals.get("driven_m2", 0) > current.totals.get("driven_m2", 0):
                    self._sections[stored.name] = stored
            else:
                older, self._sections[stored.name] = sorted((stored, current), key=self._get_recency)
                self._retire_section(older)

    def _get_recency(self, section: SectionStatus) -> tuple[bool, bool, float]:
        """A section's clock may have been reset, so the start time of its run decides last."""
        return self._is_running(section), f"{section.name}/{section.job_id}" not in self.retired_totals, section.run

    def _retire_section(self, section: SectionStatus) -> None:
        self._retire_totals(f"{section.name}/{section.job_id or section.run}", section.totals)

    def _retire_totals(self, key: str, totals: dict[str, float]) -> None:
        if totals.get("driven_m2", 1) > self.retired_totals.get(key, {}).get("driven_m2", 0):
            self.retired_totals[key] = {name: value for name, value in totals.items() if value}

    def update_notices(self, local_section: SectionStatus, now_s: float) -> Notices:
        if not self.is_linked(now_s):
            self._fault_start_s.clear()
            return {}
        slots = self.get_slots(local_section, now_s)
        online_sections = [slot.section for slot in slots if slot.section and slot.is_online]
        details = {
            Fault.SECTION_DISARMED: ", ".join(
                section.name for section in online_sections if local_section.armed and not section.armed
            ),
            Fault.SECTIONS_DISAGREE: self._find_disagreement(online_sections, now_s),
        }
        self._fault_start_s = {key: self._fault_start_s.get(key, now_s) for key in details.items() if key[1]}
        notices = {
            fault: detail for (fault, detail), start_s in self._fault_start_s.items() if now_s - start_s > SETTLING_S
        }
        offline_names = ", ".join(slot.name for slot in slots if not slot.is_online)
        if offline_names and now_s - self._linked_from_s > SETTLING_S:
            notices[Fault.SECTION_LOST] = offline_names
        return notices

    def _list_online_peers(self, now_s: float) -> list[_PeerNode]:
        return [peer for peer in self._peers.values() if now_s - peer.last_received_s < PEER_TIMEOUT_S]

    def _receive_local_report(self, stamp_s: float, now_s: float) -> None:
        if not self.is_linked(now_s):
            self._linked_from_s = now_s
        self.round_trip_s = now_s - stamp_s
        self._linked_until_s = max(self._linked_until_s, min(stamp_s, now_s) + LEASE_S)
        if self.node_id in self._grants:
            self._grants[self.node_id] = self._linked_until_s

    def _apply_command(
        self, node_command: NodeCommand, report: NodeReport, local_section: SectionStatus | None, now_s: float
    ) -> list[OperatorCommand]:
        if node_command.action == "disarm":
            self._grants.clear()
            self._recent_commands = deque(
                (entry for entry in self._recent_commands if entry[0].action != "arm"), self._recent_commands.maxlen
            )
            self.disarmed_s = now_s
        elif node_command.action == "arm":
            if not report.grants:
                return []
            if not (local_section and local_section.armed):
                self._grants.clear()
            self._grants[report.speaker] = -math.inf
            self._unacknowledged.clear()
        elif node_command.action == "refill":
            self._pending_draw_l = 0.0
        return [node_command.to_operator_command(now_s)]

    def _store_section(self, section: SectionStatus) -> None:
        previous = self._sections.get(section.name)
        if section.cab_job_id != self._cab_job_id:
            section = _clear_totals(section)
        elif previous and previous.cab_job_id == self._cab_job_id:
            if previous.run != section.run and self._is_running(previous):
                return  # two daemons have one name
            if _is_same_job(previous, section):
                self._pending_draw_l += max(0.0, section.totals.get("litres", 0) - previous.totals.get("litres", 0))
            else:
                self._retire_section(previous)
        self._sections[section.name] = section

    def _is_running(self, section: SectionStatus) -> bool:
        latest_s = max((peer.last_received_s for peer in self._peers.values()), default=0.0)
        return any(
            (peer.report.section.name, peer.report.section.run) == (section.name, section.run)
            for peer in self._list_online_peers(latest_s)
        )

    def _find_disagreement(self, online_sections: list[SectionStatus], now_s: float) -> str:
        counts = Counter([self._config.section, *(peer.report.section.name for peer in self._list_online_peers(now_s))])
        for name, count in counts.items():
            if name not in self._config.sections:
                return f"{name:.32} is not in boom.sections"
            if count > 1:
                return f"{count} daemons are named {name}"
        for left, right in pairwise(online_sections):
            if right.left_m <= left.right_m:
                return f"{right.name} is not right of {left.name}; measure nozzles.right_m from the whole boom's centre"
        if len({section.job_signature for section in online_sections}) > 1:
            return "their job differs"
        for setting in (*SETTING_NAMES, "overlap_shutoff"):
            if len({getattr(section, setting) for section in online_sections}) > 1:
                return f"their {setting} differs"
        if (
            len(
                {
                    (section.dose.rate_l_ha, section.mode == "dual" and section.dose.blanket_l_ha)
                    for section in online_sections
                }
            )
            > 1
        ):
            return "their rate differs"
        return ""
