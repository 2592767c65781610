"""Whether a configuration's recorded video looks like the images that its model was trained on."""

from contextlib import ExitStack

from sprayerd.config.root import Config
from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, Observation
from sprayerd.core.faults import Fault
from sprayerd.core.rig import Rig
from sprayerd.pipeline.frame_processor import FrameProcessor
from sprayerd.pipeline.observer import Observer
from sprayerd.replay.video_replay import VideoReplay, open_recorded_sources
from sprayerd.speed.factory import open_speed_source


class FamiliarityObserver(Observer):
    def __init__(self) -> None:
        self.is_familiar: bool | None = None  # None until a frame has a novelty

    def on_step(self, event: Event, controller: Controller) -> None:
        if isinstance(event, Observation) and event.detection.novelty is not None and self.is_familiar is not False:
            self.is_familiar = not controller.faults.is_active(Fault.UNFAMILIAR_FIELD, event.camera)


def check_field_familiarity(config: Config, rig: Rig) -> bool | None:
    """Replay the video, so that the verdict is `replay`'s. Return None for live sources or a model with no summary."""
    frame_processor = FrameProcessor.open(config, rig)
    model = getattr(frame_processor.detector, "model", None)
    if not (model and model.info.field_summary) or any(camera.kind != "files" for camera in config.camera):
        return None
    if not any(open_speed_source(speed, priority).is_recorded for priority, speed in enumerate(config.speed)):
        return None
    observer = FamiliarityObserver()
    with ExitStack() as stack:
        VideoReplay(config, *open_recorded_sources(config, stack), frame_processor=frame_processor).run([observer])
    return observer.is_familiar
