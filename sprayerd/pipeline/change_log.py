"""Logs each change of state and each fault."""

import msgspec
import structlog

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event
from sprayerd.core.faults import ActiveFault
from sprayerd.core.status import FaultStatus
from sprayerd.pipeline.observer import Observer

# Faults are not logged for this long after the start, while sources deliver their first readings.
STARTUP_GRACE_S = 0.3
log = structlog.get_logger()


class ChangeLogger(Observer):
    def __init__(self) -> None:
        self._start_s = 0.0
        self._faults: tuple[ActiveFault, ...] = ()
        self._state = (False, "spot")

    def on_start(self, start_s: float) -> None:
        self._start_s = start_s

    def on_step(self, event: Event, controller: Controller) -> None:
        at_s = round(event.at_s - self._start_s, 2)
        if (state := (controller.arming.armed, controller.mode)) != self._state:
            self._state = state
            log.info("armed" if controller.arming.armed else "disarmed", mode=controller.mode, at_s=at_s)
        if controller.faults.active is not self._faults and at_s > STARTUP_GRACE_S:
            for fault in dict.fromkeys(self._faults + controller.faults.active):
                all_fields = msgspec.to_builtins(FaultStatus.from_active_fault(fault))
                fields = {key: value for key, value in all_fields.items() if value}
                text, fields["fault"] = fields.pop("text"), fields.pop("code")
                if fault not in self._faults:
                    log.warning(text, **fields, at_s=at_s)
                elif fault not in controller.faults.active:
                    log.info("cleared", **{key: fields[key] for key in ("fault", "number") if key in fields}, at_s=at_s)
            self._faults = controller.faults.active
