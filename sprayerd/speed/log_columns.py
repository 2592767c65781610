"""Finds a speed log's columns, and the units that its header and any units row declare for them."""

import re
from collections.abc import Sequence

REQUIRED_COLUMNS = ("time_s", "speed_mps")
OPTIONAL_COLUMNS = ("latitude", "longitude", "course_deg", "turn_dps")
MILLISECOND_S = 0.001


def _build_factors(factors_by_aliases: dict[str, float]) -> dict[str, float]:
    return {unit: factor for units, factor in factors_by_aliases.items() for unit in units.split()}


_DEGREES = _build_factors({"deg degs degree degrees dd degn dege n e": 1})
# For each column, the factor from a unit, without its punctuation, to the unit in the column's name.
_FACTORS = {
    "time_s": _build_factors({"s sec secs second seconds": 1, "ms msec millis milliseconds": MILLISECOND_S, "min": 60}),
    "speed_mps": _build_factors(
        {
            "mps ms ms1 msec": 1,
            "kmh kph kmph kmhr kmh1": 1 / 3.6,
            "mph mih": 0.44704,
            "kn kt kts knot knots": 1852 / 3600,
            "fts": 0.3048,
            "cms": 0.01,
            "mms": 0.001,
        }
    ),
    "latitude": _DEGREES,
    "longitude": _DEGREES,
    "course_deg": _DEGREES,
    "turn_dps": _build_factors({"dps degs degsec degreess s": 1}),  # "°/s" leaves "s"
}
_BRACKETED_PATTERN = re.compile(r"[(\[]([^()\[\]]*)[)\]]")


class LogColumns:
    """Every method raises ValueError for a unit that is unknown, missing or contradicted."""

    def __init__(self, header: Sequence[str]) -> None:
        self._header = header
        self._indices: dict[str, int] = {}
        self._units: dict[str, str] = {}
        self._factors = dict.fromkeys(OPTIONAL_COLUMNS, 1.0)
        for name in REQUIRED_COLUMNS + OPTIONAL_COLUMNS:
            matches = _match_columns(header, name)
            if len(matches) > 1:
                raise ValueError(f"there are two {name.partition('_')[0]} columns; keep one")
            for index, units in matches.items():
                self._indices[name] = index
                for unit in units:
                    self._declare_unit(name, unit)
        if ("latitude" in self._indices) != ("longitude" in self._indices):
            raise ValueError("there is only one of the columns latitude and longitude; give both or neither")

    def get_cell(self, row: Sequence[str], name: str) -> str:
        index = self._indices.get(name, len(row))
        return row[index].strip() if index < len(row) else ""

    def get_factor(self, name: str) -> float:
        if name not in self._factors:
            raise ValueError(f"{self._describe_column(name)} has no unit; add one to its name, as in {name}")
        return self._factors[name]

    def read_units_row(self, row: Sequence[str]) -> bool:
        """Apply the units in `row` and return True, or return False if it is not a units row."""
        cells = [self.get_cell(row, name) for name in REQUIRED_COLUMNS]
        if cells[0][:1].isdigit() or not any(
            _normalize_text(cell) in _FACTORS[name] for name, cell in zip(REQUIRED_COLUMNS, cells, strict=True)
        ):
            return False
        for name in self._indices:
            if _normalize_text(unit := self.get_cell(row, name)):
                self._declare_unit(name, unit.strip("#()[] "))
        return True

    def _declare_unit(self, name: str, unit: str) -> None:
        factor, column = _FACTORS[name].get(_normalize_text(unit)), self._describe_column(name)
        if factor is None:
            raise ValueError(f"{column} has the unknown unit {unit[:40]!r}; convert its values to those of {name}")
        first_unit = self._units.setdefault(name, unit)
        if self._factors.setdefault(name, factor) != factor:
            raise ValueError(f"{column} is in {first_unit!r} and in {unit!r}; correct the header or the units row")

    def _describe_column(self, name: str) -> str:
        return f"the column {self._header[self._indices[name]].strip()!r}"


def is_header(cells: Sequence[str]) -> bool:
    return all(_match_columns(cells, name) for name in REQUIRED_COLUMNS)


def _match_columns(header: Sequence[str], name: str) -> dict[int, list[str]]:
    """Return the index and declared units of the best matches: `name` itself, else another unit, else no unit."""
    quantity = name.partition("_")[0] if name in REQUIRED_COLUMNS else _normalize_text(name)
    matches_by_priority: list[dict[int, list[str]]] = [{}, {}, {}]
    for index, cell in enumerate(header):
        stem, is_exact = (
            _normalize_text(_BRACKETED_PATTERN.sub("", cell)),
            _normalize_text(cell) == _normalize_text(name),
        )
        suffix = stem.removeprefix(quantity)
        if stem.startswith(quantity) and (not suffix or (name in REQUIRED_COLUMNS and suffix in _FACTORS[name])):
            units = [unit for unit in (suffix, *_BRACKETED_PATTERN.findall(cell)) if _normalize_text(unit)]
            matches_by_priority[0 if is_exact else 1 if units else 2][index] = units
        elif is_exact:
            matches_by_priority[0][index] = []
    return next(filter(None, matches_by_priority), {})


def _normalize_text(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())
