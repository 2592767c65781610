"""Groups a receiver's sentences into fixes, and emits one speed and one position per fix."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from sprayerd.config.speed import NmeaConfig
from sprayerd.core.events import Position, SpeedSample
from sprayerd.speed.nmea.fix_metadata import DAY_S, AccuracyEstimator, Calendar
from sprayerd.speed.nmea.headings import DirectionEstimator, YawRateEstimator
from sprayerd.speed.nmea.position_velocity import Velocity, VelocityEstimator
from sprayerd.speed.nmea.sentences import AGOPENGPS_NAME, GeoPosition, Sentence
from sprayerd.speed.nmea.standstill import StandstillDetector
from sprayerd.speed.nmea.velocity_check import VelocityChecker
from sprayerd.speed.source import RATE_SAMPLE_COUNT, Reading, Sampler, YawRate

# These have no time, or one that need not be the fix's, so they never begin a fix.
AUXILIARY_TYPES = {"GST", "GSA", "ZDA"}
POSITION_TYPES = {"RMC", "GGA", "GNS", "GLL"}
ACCURACY_TYPES = {"GGA", "GNS", "GST"}
CLOCK_WINDOW_FIXES = 20  # the minimum latency over this window sets the receiver's clock offset
MAX_LATENCY_S = 3.0  # a higher latency means that the receiver's clock has jumped
FROZEN_TIMEOUT_S = 1.0  # some receivers send whole-second times, several times a second
MAX_VALUE_AGE_S = 1.5  # of a heading, a course or a yaw rate
# A returning fix may have an empty speed. Positions replace it after this many, or one fix with no speed sentence.
EMPTY_SPEED_FIX_LIMIT = 3
OUTAGE_INTERVAL_COUNT, MIN_OUTAGE_S = 2.5, 0.25  # a gap between positions that exceeds both is an outage
HEADING_NOISE_RAD = math.radians(0.1)
YAW_RATE_NOISE_RPS = math.radians(0.1)
MIN_NOISE_MPS = 0.005


@dataclass
class _PendingFix:
    timestamp_s: float | None  # on the monotonic clock
    utc_s: float | None = None
    sentence_names: set[str] = field(default_factory=set)
    pending_sentences: list[Sentence] = field(default_factory=list)  # until the fix has a timestamp
    is_valid: bool = True
    velocity: Velocity | None = None
    has_reported_speed: bool = False
    has_invalid_position: bool = False
    position: GeoPosition | None = None
    is_speed_emitted: bool = False
    is_position_emitted: bool = False
    accuracy_types: set[str] = field(default_factory=set)


class FixAssembler:
    def __init__(self, config: NmeaConfig, priority: int, start_s: float = 0.0) -> None:
        """`start_s` is the time of a recording's first fix."""
        self._config, self._start_s = config, start_s
        self._sampler = Sampler(config, priority, "ground", default_interval_s=1.0)
        self._fix = _PendingFix(None)
        self._utc_s: float | None = None
        self._elapsed_s = 0.0  # by the receiver's clock, across midnights
        self._offsets_s: deque[float] = deque(maxlen=CLOCK_WINDOW_FIXES)
        self._fixes_without_speed = EMPTY_SPEED_FIX_LIMIT
        self._velocity_estimator, self._standstill, self._direction = (
            VelocityEstimator(),
            StandstillDetector(),
            DirectionEstimator(),
        )
        self._velocity_checker = VelocityChecker()
        self._position_s = -math.inf
        self._position_intervals_s: deque[float] = deque([math.inf], maxlen=RATE_SAMPLE_COUNT)
        self._heading_rate_estimator, self._course_rate_estimator = YawRateEstimator(), YawRateEstimator()
        self._recent_values: dict[str, tuple[float, float]] = {}
        self._last_timed_sentences: dict[str, Sentence] = {}
        self._changed_s, self._is_stale = -math.inf, False
        self._accuracy = AccuracyEstimator()
        # A live system may have no real-time clock; a recording cannot be dated in the future.
        self._calendar = Calendar(time.time() + DAY_S if config.path else math.inf)
        self._recent_accuracy_types: deque[set[str]] = deque([set()], maxlen=2)

    def add_sentence(
        self, sentence: Sentence, now_s: float | None = None, arrival_s: float | None = None
    ) -> Iterator[Reading]:
        """`arrival_s` and `now_s` are the times of a live sentence's first and last byte; None for a recording."""
        sentence_type = sentence.name[2:]
        if sentence_type not in AUXILIARY_TYPES:
            if now_s is not None and self._is_frozen(sentence, now_s):
                self._fix = _PendingFix(None)
                return
            if self._is_start_of_fix(sentence):
                yield from self._emit_position(now_s)  # in case an accuracy sentence was lost
                self._recent_accuracy_types.append(self._fix.accuracy_types)
                self._end_fix()
                self._fix = _PendingFix(arrival_s)
            self._update_clock(sentence)
        fix = self._fix
        if sentence_type in ("RMC", "GGA"):
            fix.is_valid &= sentence.is_valid
        fix.has_invalid_position |= sentence_type in POSITION_TYPES and not sentence.is_valid
        if sentence_type in ACCURACY_TYPES and sentence.utc_s == fix.utc_s:
            fix.accuracy_types.add(sentence_type)
        self._accuracy.add_sentence(sentence, self._elapsed_s)
        if sentence.speed_mps is not None:
            fix.velocity = fix.velocity or Velocity(sentence.speed_mps, sentence.course_deg)
            fix.has_reported_speed, self._fixes_without_speed = True, 0
        if sentence.position and not fix.position:
            fix.position = sentence.position
            if fix.utc_s is not None:
                derived_velocity = self._derive_velocity(sentence.position, sentence.quality)
                if self._fixes_without_speed >= EMPTY_SPEED_FIX_LIMIT:
                    fix.velocity = derived_velocity
        # Without a fix, the date may be the firmware's default.
        if fix.is_valid and fix.position and sentence.date_unix_s is not None and sentence.utc_s is not None:
            self._calendar.set_date(sentence.date_unix_s, sentence.utc_s)
        if sentence_type not in AUXILIARY_TYPES:
            fix.pending_sentences.append(sentence)
        if fix.timestamp_s is None:
            return
        at_s = fix.timestamp_s if now_s is None else now_s
        while fix.pending_sentences:
            self._record_heading_and_yaw_rate(fix.pending_sentences.pop(), fix.timestamp_s)
        if fix.is_valid and fix.position:
            self._standstill.add_position(fix.timestamp_s, fix.position)
        if fix.is_valid and fix.velocity and not fix.is_speed_emitted:
            fix.is_speed_emitted = True
            velocity = fix.velocity
            if not velocity.age_s:
                lacks_course = velocity.course_deg is None and AGOPENGPS_NAME in fix.sentence_names
                velocity = self._velocity_checker.correct_velocity(self._elapsed_s, velocity, lacks_course=lacks_course)
            yield self._create_sample(at_s, fix.timestamp_s, velocity)
        # Defer the position until the recurring accuracy sentences arrive, so that it has this fix's accuracy.
        if fix.accuracy_types >= set.intersection(*self._recent_accuracy_types):
            yield from self._emit_position(now_s)

    def _end_fix(self) -> None:
        fix = self._fix
        if not (fix.is_valid and fix.position):
            if fix.has_invalid_position:
                self._discard_positions()
        elif not fix.has_reported_speed:
            has_speed_sentence = any(name[2:] in ("RMC", "VTG") for name in fix.sentence_names)
            self._fixes_without_speed += 1 if has_speed_sentence else EMPTY_SPEED_FIX_LIMIT

    def _derive_velocity(self, position: GeoPosition, quality: int | None) -> Velocity | None:
        """A position jumps when the fix returns after an outage, so no difference spans one."""
        fix_s, jitter_m = self._elapsed_s, self._standstill.jitter_m
        if (interval_s := fix_s - self._position_s) > 0:
            if interval_s > max(OUTAGE_INTERVAL_COUNT * min(self._position_intervals_s), MIN_OUTAGE_S):
                self._discard_positions()
            self._position_intervals_s.append(interval_s)
        self._position_s = fix_s
        if self._standstill.has_measured_jitter and self._velocity_estimator.detect_jump(fix_s, position, jitter_m):
            self._standstill.discard_positions()
        velocity = self._velocity_estimator.add_position(fix_s, position, quality, jitter_m)
        self._velocity_checker.add_derived_velocity(fix_s, velocity)
        return None if velocity and self._standstill.is_undecidable(velocity) else velocity

    def _discard_positions(self) -> None:
        self._velocity_estimator.reset()
        self._standstill.discard_positions()
        self._velocity_checker.add_derived_velocity(self._elapsed_s, None)

    def _emit_position(self, now_s: float | None) -> Iterator[Position]:
        fix = self._fix
        if fix.is_valid and fix.position and fix.timestamp_s is not None and not fix.is_position_emitted:
            fix.is_position_emitted = True
            at_s = fix.timestamp_s if now_s is None else now_s
            yield Position(
                at_s,
                self._sampler.subtract_lag(fix.timestamp_s, at_s),
                fix.position.latitude_deg,
                fix.position.longitude_deg,
                self._get_recent_value("course", fix.timestamp_s),
                self._accuracy.estimate_accuracy_m(self._elapsed_s),
                None if fix.utc_s is None else self._calendar.advance_to(fix.utc_s),
            )

    def _record_heading_and_yaw_rate(self, sentence: Sentence, timestamp_s: float) -> None:
        if sentence.heading_deg is not None:
            self._recent_values["heading"] = timestamp_s, sentence.heading_deg - self._config.heading_offset_deg
            self._heading_rate_estimator.add_heading(timestamp_s, sentence.heading_deg, HEADING_NOISE_RAD)
        if sentence.yaw_rate_rps is not None:
            self._recent_values["yaw_rate"] = timestamp_s, sentence.yaw_rate_rps

    def _is_frozen(self, sentence: Sentence, now_s: float) -> bool:
        """A bridge that is disconnected from its receiver may repeat the last fix indefinitely."""
        if sentence.utc_s is not None and sentence != self._last_timed_sentences.get(sentence.name):
            self._last_timed_sentences[sentence.name], self._changed_s = sentence, now_s
        if sentence.utc_s is not None:
            self._is_stale = now_s - self._changed_s > FROZEN_TIMEOUT_S
        return self._is_stale

    def _is_start_of_fix(self, sentence: Sentence) -> bool:
        """A new time or a repeated sentence name starts the next fix."""
        fix, utc_s = self._fix, sentence.utc_s
        return (
            not fix.sentence_names
            or sentence.name in fix.sentence_names
            or (None not in (utc_s, fix.utc_s) and utc_s != fix.utc_s)
        )

    def _update_clock(self, sentence: Sentence) -> None:
        fix, utc_s = self._fix, sentence.utc_s
        fix.sentence_names.add(sentence.name)
        if utc_s is not None and fix.utc_s is None:
            fix.utc_s = utc_s
            step_s = 0.0 if self._utc_s is None else (utc_s - self._utc_s + DAY_S / 2) % DAY_S - DAY_S / 2
            self._utc_s, self._elapsed_s = utc_s, self._elapsed_s + step_s
            if fix.timestamp_s is None:
                self._elapsed_s -= min(step_s, 0.0)  # concatenated recordings
                fix.timestamp_s = self._start_s + self._elapsed_s
            else:
                fix.timestamp_s = self._remove_jitter(fix.timestamp_s, step_s)

    def _remove_jitter(self, arrival_s: float, step_s: float) -> float:
        """Return a timestamp from the receiver's clock, which has no arrival jitter."""
        offset_s = arrival_s - self._elapsed_s
        if step_s <= 0 or offset_s - min(self._offsets_s, default=offset_s) > MAX_LATENCY_S:
            self._offsets_s.clear()
        self._offsets_s.append(offset_s)
        return self._elapsed_s + min(self._offsets_s)

    def _get_recent_value(self, name: str, now_s: float) -> float | None:
        at_s, value = self._recent_values.get(name, (-math.inf, None))
        return value if now_s - at_s <= MAX_VALUE_AGE_S else None

    def _create_sample(self, at_s: float, fix_s: float, velocity: Velocity) -> SpeedSample:
        timestamp_s = fix_s - velocity.age_s
        speed_mps, course_deg, signed = velocity.speed_mps, velocity.course_deg, False
        noise_mps = max(math.hypot(self._config.noise_mps, velocity.noise_mps), MIN_NOISE_MPS)
        accuracy_m = self._accuracy.estimate_accuracy_m(self._elapsed_s)
        if not self._standstill.detect_motion(fix_s, velocity, noise_mps, accuracy_m):
            speed_mps = 0.0
            self._direction.record_standstill(timestamp_s)
        elif course_deg is not None:
            heading_deg = self._get_recent_value("heading", timestamp_s)
            if self._config.detect_reverse or heading_deg is not None:
                signed = self._direction.record_motion(timestamp_s, speed_mps, course_deg, heading_deg)
            self._recent_values["course"] = fix_s, course_deg
            self._course_rate_estimator.add_heading(
                timestamp_s, course_deg + (180 if self._direction.sign < 0 else 0), noise_mps / speed_mps
            )
        yaw_rate_rps = self._get_recent_value("yaw_rate", timestamp_s)
        yaw_rate = (
            YawRate(yaw_rate_rps, YAW_RATE_NOISE_RPS)
            if yaw_rate_rps is not None
            else self._heading_rate_estimator.estimate_yaw_rate(timestamp_s)
        )
        sample = self._sampler.create_sample(
            at_s,
            timestamp_s,
            speed_mps * self._direction.sign,
            signed=signed,
            noise_mps=velocity.noise_mps,
            yaw_rate=yaw_rate or (self._course_rate_estimator.estimate_yaw_rate(timestamp_s) if speed_mps else None),
        )
        if velocity.age_s and not speed_mps:  # a difference of positions lags, so its stop is not extrapolated
            return sample
        distance_m, duration_s = self._standstill.measure_unconfirmed_travel()
        return replace(sample, unconfirmed_m=distance_m * self._config.scale, unconfirmed_s=duration_s)
