"""One camera's whole chain, from an MJPEG video to valve edges, beside YOLO11n's network alone. One core.

    python -m benchmarks.boom_speed DATA/val YOLO11N.onnx

`detectors_peers.export_yolo` makes the peer's file. Real photographs lie flat under a simulated boom.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from benchmarks.speed_scenes import CAMERA, build_image_strip, build_rig_config
from sprayerd.config.detector import DetectorConfig
from sprayerd.detectors.model.onnx_session import OnnxSession
from sprayerd.replay.video_replay import VideoReplay, open_recorded_sources
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import ROUGH_SWING, BoomSwing, Drive

DURATION_S, ROUND_COUNT, JPEG_QUALITY = 8, 3, 80


def write_video(path, directory, drive, camera):
    source = FieldCamera(build_image_strip(directory, DURATION_S * drive.get_speed_mps(0) + 3), drive, camera)
    writer = cv2.VideoWriter(
        str(path), cv2.CAP_OPENCV_MJPEG, cv2.VideoWriter.fourcc(*"MJPG"), source.fps, source.size_px
    )
    writer.set(cv2.VIDEOWRITER_PROP_QUALITY, JPEG_QUALITY)
    while source.grab() is not None:
        writer.write(source.decode())
    writer.release()


def measure_chain(config):
    """Return the processor time, and the number of frames that the detector processed."""
    with ExitStack() as stack:
        replay = VideoReplay(config, *open_recorded_sources(config, stack))
        start_s = time.process_time()
        observation_count = replay.run().coverage.totals.looks
        return time.process_time() - start_s, observation_count


def measure_peer_s(network):
    tensor, start_s = np.zeros((1, 3, 480, 640), np.float32), time.process_time()
    for _ in range(10):
        network.run(tensor)
    return (time.process_time() - start_s) / 10


def main(directory, peer_path):
    cv2.setNumThreads(1)
    network = OnnxSession(peer_path.read_bytes(), "YOLO11n", "cpu", 1)
    print("| Boom | Chain, each second | Of YOLO11n on the detector's frames | Of YOLO11n on every frame |")
    print("|---|---|---|---|")
    for name, swing, kmh in (("Rigid", BoomSwing(), 12), ("Swinging", ROUGH_SWING, 12), ("Swinging", ROUGH_SWING, 25)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory) / "pass.avi"
            config = build_rig_config({"source": "fixed", "kmh": kmh}, [CAMERA | {"source": str(path)}])
            config = config.model_copy(update={"detector": DetectorConfig(model="soy", provider="cpu", threads=1)})
            write_video(path, directory, Drive([(0, kmh / 3.6)], DURATION_S, swing=swing), config.camera[0])
            rounds = [(*measure_chain(config), measure_peer_s(network)) for _ in range(ROUND_COUNT)]
        chain_s, observation_count, peer_s = np.median(rounds, axis=0)
        ratios = f"{chain_s / observation_count / peer_s:.2f} | {chain_s / (30 * DURATION_S) / peer_s:.2f}"
        print(f"| {name}, {kmh} km/h | {1000 * chain_s / DURATION_S:.0f} ms | {ratios} |", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
