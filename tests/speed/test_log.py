import math

import pytest

from sprayerd.core.events import Position
from sprayerd.errors import SprayerError
from tests.speed.senders import open_source, read_samples

VALID_LOG = "time_s,speed_mps\n0.0,1.5\n0.1,-2.25\n"


@pytest.fixture
def write_log(tmp_path):
    def write_file(text):
        (tmp_path / "speed.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return {"source": "log", "path": tmp_path / "speed.csv"}

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VALID_LOG.replace("\n", "\r\n"),
        VALID_LOG.replace("\n", "\r"),
        VALID_LOG.replace(",", ";").replace(".", ","),
        VALID_LOG.replace(",", "\t"),
        "Speed against time\n" + VALID_LOG,
        "Pass 3, north field\n\n" + VALID_LOG + ",\n\n",
        'sep=;\n"Speed_MPS";"Time (s)";note\n"1.5";"0";é\n"−2.25";"0.1";\n',
        VALID_LOG.replace("mps\n", "mps\ns,m/s\n# dry soil\n"),
        b"caf\xe9\n" + VALID_LOG.encode(),
    ],
)
def test_csv_dialects_parse_identically(text, write_log):
    assert [(sample.at_s, sample.speed_mps) for sample in read_samples(write_log(text))] == [(0, 1.5), (0.1, -2.25)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_LOG + "0.2,fast\n", "line 4: speed_mps is 'fast'"),
        (VALID_LOG + "0.05,1\n", "line 4: time_s runs backwards"),
        (VALID_LOG + "0,2,1,5\n", "decimal commas"),
        (VALID_LOG + "#DIV/0!,1\n", "line 4: time_s"),
        ("time_s,speed_mps,latitude\n0,1,4\n1,1,4\n", "only one of"),
        (VALID_LOG + "0.2,nan\n", "line 4"),
        (VALID_LOG.encode("utf-16"), "UTF-8"),
        ("time_s,velocity\n0,1\n1,1\n", "speed_mps"),
        ("time_s,speed_mps\n0,1\n", "two rows"),
    ],
)
def test_invalid_log_is_rejected_with_its_cause(text, message, write_log):
    with pytest.raises(SprayerError, match=message):
        open_source(write_log(text))


@pytest.mark.parametrize(
    "text",
    [
        "time,speed\ns,km/h\n0,36\n2,-18\n",
        "time_s,speed\n,[KPH]\n0,36\n2,-18\n",
        "time,speed\n# ms,km/h\n0,36\n2000,-18\n",
        "s;km/h\ntime;speed\n0;36\n2;-18\n",
        "time_s,speed_kmh\ns,km/h\n0,36\ns,km/h\n2,-18\n",
        "Time (ms);Speed [mph]\n0;22,369363\n2000;-11,184681\n",
        "time_ms,speed_knots\n0,19.438445\n2000,-9.719222\n",
        "time_s,speed_mps (m/s)\n0,10\n2,-5\n",
        "time,time_s,speed_kmh,speed_mps,speed_accuracy\n,s,km/h,m/s,m/s\n12:00,0,36,10,1\n12:01,2,-18,-5,1\n",
    ],
)
def test_declared_units_are_converted(text, write_log):
    first_sample, *_, last_sample = read_samples(write_log(text))
    assert (first_sample.at_s, first_sample.speed_mps, last_sample.at_s, last_sample.speed_mps) == pytest.approx(
        (0, 10, 2, -5)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time_s,speed_mps\ns,km/h\n0,1\n1,1\n", "line 2: .*'speed_mps' is in 'mps' and in 'km/h'"),
        ("time_s,speed_mps\n#s,mph\n0,1\n1,1\n", "line 2: .*'mph'"),
        ("time_s,speed_mps\nms,m/s\n0,1\n1,1\n", "line 2: .*'time_s' is in 's' and in 'ms'"),
        ("s,km/h\ntime_s,speed_mps\n0,1\n1,1\n", "'km/h'"),
        ("time_s,speed_mps (km/h)\n0,1\n1,1\n", "line 1: .*'km/h'"),
        ("time,speed\ns,m/s\n0,1\ns,km/h\n1,1\n", "line 4: .*'km/h'"),
        ("time_s,speed_mps\ns,furlongs\n0,1\n1,1\n", "line 2: .*unknown unit 'furlongs'"),
        ("time_s,speed_mps,turn_dps\ns,m/s,rad/s\n0,1,0\n1,1,0\n", "line 2: .*'turn_dps'.*'rad/s'"),
        ("time_s,speed\n0,1\n1,1\n", "line 2: .*'speed' has no unit"),
        ("time_s,speed_kmh,speed_mph\n0,1,1\n1,1,1\n", "two speed columns"),
        ("time_ms;speed_mps\n1.000;1\n1.100;1\n", "line 2: .*ambiguous"),
    ],
)
def test_contradictory_unknown_and_missing_units_are_rejected(text, message, write_log):
    with pytest.raises(SprayerError, match=message):
        open_source(write_log(text))


@pytest.mark.parametrize("number_text", ["1,200.5", "1.200,5", "1\xa0200,5"])
def test_thousands_may_be_grouped(number_text, write_log):
    assert read_samples(write_log(f"time_s;speed_mps\n0;1\n{number_text};1\n"))[-1].at_s == 1200.5


def test_optional_columns_are_parsed(write_log):
    text = "time_s,speed_mps,latitude,longitude,course_deg,turn_dps\n0,1,45.5,-7,90,-3\n1,1,,,,\n"
    turning, position, straight = open_source(write_log(text)).generate_readings(0.0)
    assert (turning.yaw_rate_rps, straight.yaw_rate_rps) == (math.radians(-3), None)
    assert position == Position(0, 0, 45.5, -7, 90)
