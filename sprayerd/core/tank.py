"""Estimates the tank level from the litres sprayed."""

from sprayerd.errors import SprayerError

LOW_FRACTION = 0.1


class Tank:
    """Its level is unknown until the first refill."""

    def __init__(self, capacity_l: float | None) -> None:
        self._capacity_l = capacity_l
        self._empty_at_l: float | None = None  # the cumulative litres sprayed at which the tank is empty

    @property
    def is_level_unknown(self) -> bool:
        return self._capacity_l is not None and self._empty_at_l is None

    def get_remaining_l(self, sprayed_l: float) -> float | None:
        return None if self._empty_at_l is None else max(0.0, self._empty_at_l - sprayed_l)

    def is_low(self, sprayed_l: float) -> bool:
        return 0 < (self.get_remaining_l(sprayed_l) or 0) <= LOW_FRACTION * (self._capacity_l or 0)

    def subtract_litres(self, litres: float) -> None:
        """Account for `litres` that are not in this run's totals: another section's, or a measured leak."""
        if self._empty_at_l is not None and litres > 0:
            self._empty_at_l -= litres

    def refill(self, litres: float | None, sprayed_l: float) -> None:
        if self._capacity_l is None:
            raise SprayerError("the tank's capacity is not configured: set job.tank_l")
        if litres is not None and not 0 <= litres <= self._capacity_l:
            raise SprayerError(f"litres must be 0 to {self._capacity_l:g} (job.tank_l), got {litres:g}")
        self._empty_at_l = sprayed_l + (self._capacity_l if litres is None else litres)
