"""The callbacks by which logs, recordings and video output observe a live or replayed run."""

from sprayerd.cameras.source import Image
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event


class Observer:
    """In a live run these are called on time-critical threads, and must not block."""

    def on_start(self, start_s: float) -> None:
        """`start_s` is when a recorded camera's first frame is exposed."""

    def on_step(self, event: Event, controller: Controller) -> None:
        """Called after `controller` has processed `event`."""

    def on_frame_processed(self, camera: int, exposure_s: float, image: Image) -> None:
        """Called after the detector has processed `image`."""
