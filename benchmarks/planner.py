"""The planner and scheduler's time for one frame, as the boom grows.

python -m benchmarks.planner
"""

import math
import statistics
import time
from dataclasses import replace

import cv2

from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.events import OperatorCommand, SpeedSample
from sprayerd.core.scheduling.scheduler import Scheduler
from sprayerd.pipeline.frame_processor import FrameProcessor
from sprayerd.simulation.bench import SPEED_MPS, generate_synthetic_frames
from sprayerd.simulation.demo import build_demo_config
from sprayerd.simulation.synthetic_field import WIDTH_M

ROUNDS = 300
STRIDE_M = 0.72


def measure_plan_ms(rigs: int, model: str = "drawn") -> float:
    """Return the median time for 3.5 weeds a square metre, with `rigs` cameras over 32 nozzles each."""
    config = build_demo_config(model)
    single_rig = build_rig(config)
    frame_processor = FrameProcessor.open(config, single_rig)
    observations = [frame_processor.process_frame(0, 0, frame, 0) for frame in generate_synthetic_frames((640, 480))]
    shifts_m = [WIDTH_M * (i - (rigs - 1) / 2) for i in range(rigs)]
    rig = replace(
        single_rig,
        cameras=tuple(replace(single_rig.cameras[0], right_m=shift_m) for shift_m in shifts_m),
        nozzles=tuple(
            replace(nozzle, right_m=nozzle.right_m + shift_m) for shift_m in shifts_m for nozzle in single_rig.nozzles
        ),
    )
    controller, scheduler, times_s = Controller(rig), Scheduler(rig.nozzles), []
    controller.step(OperatorCommand(0, "arm"))
    for index in range(ROUNDS):
        now_s = index * STRIDE_M / SPEED_MPS
        scheduler.pop_due_edges(now_s)
        scheduler.renew_lease(now_s, math.inf, controller.step(SpeedSample(now_s, now_s, SPEED_MPS, math.inf)))
        for camera_index in range(rigs):
            observation = replace(
                observations[(index + camera_index) % len(observations)],
                at_s=now_s,
                exposure_s=now_s,
                camera=camera_index,
            )
            start_s = time.perf_counter()
            scheduler.renew_lease(now_s, math.inf, controller.step(observation))
            times_s.append(time.perf_counter() - start_s)
    return 1000 * statistics.median(times_s)


def main() -> None:
    cv2.setNumThreads(1)
    for rigs in (1, 2, 4, 10):
        print(f"planner, {32 * rigs} nozzles: {measure_plan_ms(rigs):.2f} ms a frame", flush=True)


if __name__ == "__main__":
    main()
