"""The accuracy and the calendar time of a fix, each of which a receiver splits across several sentences."""

import math

from sprayerd.speed.nmea.sentences import Sentence

DAY_S = 86400
# The GPS week number has 10 bits, so old firmware reports a date that is a multiple of this too early.
WEEK_ROLLOVER_S = 1024 * 7 * DAY_S
LAST_ROLLOVER_UNIX_S = 1_554_595_200  # 2019-04-07
MIDNIGHT_WINDOW_S = 2.0  # the date field may advance this long before or after the time field wraps

# Typical horizontal standard deviation at HDOP 1, by GGA fix quality: differential, RTK fixed, RTK float, dead
# reckoning and SBAS. Any other quality, or none, counts as autonomous.
ACCURACY_BY_QUALITY_M = {2: 0.5, 4: 0.02, 5: 0.3, 6: 10.0, 9: 0.5}
AUTONOMOUS_ACCURACY_M = 1.5
REPORT_TIMEOUT_S = 2.5  # GST, GGA and GSA may be sent less often than the position


class AccuracyEstimator:
    """Prefers GST; else scales the fix quality's typical error by HDOP."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, float]] = {}  # time and value

    def add_sentence(self, sentence: Sentence, time_s: float) -> None:
        for name, quality in (("quality", sentence.quality), ("mode", sentence.mode_quality)):
            if quality is not None:
                # An earlier GST describes the solution type that has just ended.
                if self._get_report(name, time_s) not in (None, quality):
                    self._reports.pop("sigma_m", None)
                self._reports[name] = time_s, quality
        for name, value in (("hdop", sentence.hdop), ("sigma_m", sentence.sigma_m)):
            if value is not None and value > 0:  # receivers write 0 for "not computed"
                self._reports[name] = time_s, value

    def estimate_accuracy_m(self, time_s: float) -> float:
        if sigma_m := self._get_report("sigma_m", time_s):
            return sigma_m
        # Before NMEA 4.1 the mode indicator has no letter for RTK, so GGA's quality is preferred.
        quality = self._get_report("quality", time_s) or self._get_report("mode", time_s)
        hdop = self._get_report("hdop", time_s)
        return ACCURACY_BY_QUALITY_M.get(int(quality or 1), AUTONOMOUS_ACCURACY_M) * (hdop or 1.0)

    def _get_report(self, name: str, time_s: float) -> float | None:
        report_s, value = self._reports.get(name, (-math.inf, None))
        return value if abs(time_s - report_s) <= REPORT_TIMEOUT_S else None


class Calendar:
    """Converts a time of day to Unix time, from the newest date that the receiver sent."""

    def __init__(self, max_unix_s: float) -> None:
        """A rollover is corrected only up to `max_unix_s`, so that an old recording's date is unchanged."""
        self._max_unix_s = max_unix_s
        self._unix_s: float | None = None

    def set_date(self, date_unix_s: float, utc_s: float) -> None:
        unix_s = date_unix_s + utc_s
        corrected_s = unix_s + WEEK_ROLLOVER_S * max(0, math.ceil((LAST_ROLLOVER_UNIX_S - unix_s) / WEEK_ROLLOVER_S))
        if self._unix_s is None or MIDNIGHT_WINDOW_S < utc_s < DAY_S - MIDNIGHT_WINDOW_S:
            self._unix_s = corrected_s if corrected_s <= self._max_unix_s else unix_s

    def advance_to(self, utc_s: float) -> float | None:
        """Return the Unix time with time of day `utc_s` that is nearest the previous one; None before any date."""
        if self._unix_s is not None:
            self._unix_s = utc_s + DAY_S * round((self._unix_s - utc_s) / DAY_S)
        return self._unix_s
