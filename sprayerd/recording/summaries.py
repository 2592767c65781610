"""Reduces observations, poses and coverage to the messages that maps need, so that exports decode no score map."""

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.coverage.updates import CoverageUpdate, SprayedArea, UnsprayedArea
from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.core.events import Observation
from sprayerd.core.odometry import track
from sprayerd.recording.messages import TILES_PER_SIDE, CoverageRecord, PoseRecord, WeedCoverRecord

SAMPLES_PER_TILE = 32  # along each side
TIME_DECIMALS = 6
AMOUNT_DECIMALS = 9


def compute_weed_cover(observation: Observation) -> WeedCoverRecord:
    detection = observation.detection
    weed_mask = _sample_tiles(detection.target) >= THRESHOLD_SCORE
    valid_mask = np.ones_like(weed_mask) if detection.valid_mask is None else _sample_tiles(detection.valid_mask)
    sample_counts = valid_mask.sum(axis=(1, 3))
    permille = np.rint(1000 * (weed_mask & valid_mask).sum(axis=(1, 3)) / np.maximum(sample_counts, 1))
    permille[sample_counts < SAMPLES_PER_TILE**2 / 2] = -1
    return WeedCoverRecord(
        observation.exposure_s, observation.camera, observation.size_px, tuple(permille.astype(int).ravel().tolist())
    )


def _sample_tiles(values: NDArray[np.uint8] | NDArray[np.bool_]) -> NDArray[np.uint8]:
    samples_per_side = TILES_PER_SIDE * SAMPLES_PER_TILE
    rows, columns = ((2 * np.arange(samples_per_side) + 1) * size // (2 * samples_per_side) for size in values.shape)
    sampled = np.asarray(values.take(rows, 0).take(columns, 1), np.uint8)
    return sampled.reshape(TILES_PER_SIDE, SAMPLES_PER_TILE, TILES_PER_SIDE, SAMPLES_PER_TILE)


def encode_pose(at_s: float, pose: track.Pose) -> PoseRecord:
    values = pose.position.real, pose.position.imag, pose.heading_rad, pose.travel_m
    return PoseRecord(round(at_s, TIME_DECIMALS), *(round(value, 5) for value in values))


class CoverageMerger:
    """Merges adjacent areas, since the controller classifies ground at least ten times a second."""

    def __init__(self) -> None:
        self._unsprayed: dict[tuple[str, float, float], list[UnsprayedArea]] = {}
        self._sprayed: dict[int, list[SprayedArea]] = {}

    def add_update(self, update: CoverageUpdate) -> None:
        for area in update.unsprayed:
            areas = self._unsprayed.setdefault(area[:3], [])
            if areas and areas[-1].end_s == area.start_s:
                areas[-1] = areas[-1]._replace(end_s=area.end_s, area_m2=areas[-1].area_m2 + area.area_m2)
            else:
                areas.append(area)
        for spot in update.sprayed:
            spots = self._sprayed.setdefault(spot.nozzle, [])
            if spots and spots[-1].end_s == spot.start_s and spots[-1].kind == spot.kind:
                _, start_s, _, litres, area_m2, _ = spots[-1]
                spots[-1] = spot._replace(start_s=start_s, litres=litres + spot.litres, area_m2=area_m2 + spot.area_m2)
            else:
                spots.append(spot)

    def pop_messages(self, at_s: float) -> list[CoverageRecord]:
        unsprayed = tuple(
            area._replace(
                start_s=round(area.start_s, TIME_DECIMALS),
                end_s=round(area.end_s, TIME_DECIMALS),
                area_m2=round(area.area_m2, AMOUNT_DECIMALS),
            )
            for areas in self._unsprayed.values()
            for area in areas
        )
        sprayed = tuple(
            SprayedArea(
                spot.nozzle,
                round(spot.start_s, TIME_DECIMALS),
                round(spot.end_s, TIME_DECIMALS),
                round(spot.litres, AMOUNT_DECIMALS),
                round(spot.area_m2, AMOUNT_DECIMALS),
                spot.kind,
            )
            for spots in self._sprayed.values()
            for spot in spots
        )
        self._unsprayed, self._sprayed = {}, {}
        return [CoverageRecord(at_s, unsprayed, sprayed)] if unsprayed or sprayed else []
