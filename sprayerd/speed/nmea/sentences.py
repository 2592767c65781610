"""Parses motion, accuracy and time from NMEA 0183 sentences."""

import calendar
import datetime
import math
import re
from functools import reduce
from operator import xor
from typing import NamedTuple

from pynmeagps import NMEAMessage, NMEAMessageError, NMEAParseError, NMEAReader, NMEATypeError

KNOT_MPS = 1852 / 3600
MINUTE_OF_LATITUDE_M = 1852
# Unanchored: loggers drop the $ or prepend a timestamp, and receivers interleave binary messages.
SENTENCE_PATTERN = re.compile(
    rb"[A-OQ-Z][A-Z](?:RMC|VTG|GGA|GNS|GLL|HDT|THS|ROT|GST|GSA|ZDA),[\w,.+\- ]{0,120}\*[0-9A-Fa-f]{2}"
)
# AgOpenGPS boards: GGA's fields up to the altitude, then the age of corrections, knots and heading.
AGOPENGPS_PATTERN = re.compile(
    rb"(?P<body>(?P<name>PANDA|PAOGI)(?P<gga>(?:,[\w.+\- ]{0,20}){9}),[^,*]*,(?P<knots>[^,*]*)"
    rb"(?:,(?P<heading>[^,*]*)[^*]{0,60})?)\*(?P<checksum>[0-9A-Fa-f]{2})"
)
AGOPENGPS_NAME = "AOGGA"
LATITUDE_PATTERN = re.compile(rb",\d{4}\.(\d+),[NS],")
# No fix, manual input, and simulation mode.
INVALID_QUALITIES = (0, 7, 8, "")
INVALID_MODES = set("NMSV")
# The GGA fix quality for each mode indicator, most accurate first.
QUALITY_BY_MODE = {"R": 4, "F": 5, "D": 2, "P": 3, "A": 1, "E": 6}


class GeoPosition(NamedTuple):
    latitude_deg: float
    longitude_deg: float
    resolution_m: float


class Sentence(NamedTuple):
    name: str  # talker and type
    is_valid: bool = True
    utc_s: float | None = None  # since midnight
    position: GeoPosition | None = None
    quality: int | None = None
    speed_mps: float | None = None
    course_deg: float | None = None
    heading_deg: float | None = None
    yaw_rate_rps: float | None = None
    mode_quality: int | None = None  # the mode indicator of a position, as a GGA fix quality
    hdop: float | None = None
    sigma_m: float | None = None  # horizontal standard deviation
    date_unix_s: int | None = None  # at 00:00 UTC


def parse_sentence(line: bytes) -> Sentence | None:
    """Return None for a malformed or unsupported line."""
    if not (match := SENTENCE_PATTERN.search(line)):
        return _parse_agopengps_sentence(line)
    try:
        message = NMEAReader.parse(b"$" + match[0])  # validates the checksum
    except NMEAMessageError, NMEAParseError, NMEATypeError, ValueError:
        return None
    if message is None:
        return None
    name, time = match[0][:5].decode(), getattr(message, "time", None)
    utc_s = None
    if isinstance(time, datetime.time):
        utc_s = 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6
    if not _is_valid(message):
        return Sentence(name, False, utc_s)
    knots, kmh, yaw_rate_dpm = (
        _get_number(message, "spd", "sogn"),
        _get_number(message, "sogk"),
        _get_number(message, "rot"),
    )
    position, quality = _parse_position(message, match[0]), _get_number(message, "quality")
    modes = getattr(message, "posMode", "") if position else ""
    return Sentence(
        name,
        utc_s=utc_s,
        position=position,
        quality=None if quality is None else int(quality),
        speed_mps=abs(kmh) / 3.6 if kmh is not None else None if knots is None else abs(knots) * KNOT_MPS,
        course_deg=_get_number(message, "cog", "cogt"),
        heading_deg=_get_number(message, "headingT", "heading", "headt"),
        yaw_rate_rps=None if yaw_rate_dpm is None else math.radians(yaw_rate_dpm / 60),
        mode_quality=next((value for mode, value in QUALITY_BY_MODE.items() if mode in modes), None),
        hdop=_get_number(message, "HDOP"),
        sigma_m=_parse_sigma_m(message),
        date_unix_s=_parse_date_unix_s(message),
    )


def _parse_agopengps_sentence(line: bytes) -> Sentence | None:
    """$PANDA's heading and both yaw rates are not read: their units and origin differ between firmwares."""
    match = AGOPENGPS_PATTERN.search(line)
    if not match or reduce(xor, match["body"]) != int(match["checksum"], 16):
        return None
    gga_body = b"GNGGA" + match["gga"].replace(b" ", b"") + b",M,,M,,"
    if not (sentence := parse_sentence(b"%s*%02X" % (gga_body, reduce(xor, gga_body)))):
        return None
    knots = _parse_decimal(match["knots"]) if sentence.is_valid else None
    heading_deg = _parse_decimal(match["heading"]) if sentence.is_valid and match["name"] == b"PAOGI" else None
    return sentence._replace(
        name=AGOPENGPS_NAME,
        speed_mps=None if knots is None else abs(knots) * KNOT_MPS,
        heading_deg=heading_deg if heading_deg is not None and 0 <= heading_deg <= 360 else None,
    )


def _parse_decimal(text: bytes | None) -> float | None:
    return float(text) if text and re.fullmatch(rb" *[+-]?(\d{1,9}\.?\d*|\.\d+) *", text) else None


def _parse_sigma_m(message: NMEAMessage) -> float | None:
    """GST gives the error along north and east, along the axes of its ellipse, or both."""
    for x_field, y_field in (("stdLat", "stdLong"), ("stdMajor", "stdMinor")):
        if sigma_m := math.hypot(_get_number(message, x_field) or 0, _get_number(message, y_field) or 0):
            return sigma_m
    return None


def _parse_date_unix_s(message: NMEAMessage) -> int | None:
    try:
        date = getattr(message, "date", None) or datetime.date(message.year, message.month, message.day)
    except AttributeError, TypeError, ValueError, OverflowError:
        return None
    return calendar.timegm(date.timetuple())


def _is_valid(message: NMEAMessage) -> bool:
    modes = set(getattr(message, "posMode", "") or getattr(message, "mi", ""))  # GNS has one for each constellation
    return (
        getattr(message, "status", "A") in ("A", "D")
        and getattr(message, "valid", "A") == "A"
        and getattr(message, "quality", 1) not in INVALID_QUALITIES
        and not (modes and modes <= INVALID_MODES)
    )


def _get_number(message: NMEAMessage, *names: str) -> float | None:
    values = (getattr(message, name, None) for name in names)
    return next((float(value) for value in values if isinstance(value, int | float) and math.isfinite(value)), None)


def _parse_position(message: NMEAMessage, text: bytes) -> GeoPosition | None:
    latitude_deg, longitude_deg, digits_match = (
        _get_number(message, "lat"),
        _get_number(message, "lon"),
        LATITUDE_PATTERN.search(text),
    )
    if latitude_deg is None or longitude_deg is None or not digits_match or abs(latitude_deg) > 90:
        return None
    return GeoPosition(latitude_deg, longitude_deg, MINUTE_OF_LATITUDE_M / 10 ** len(digits_match[1]))
