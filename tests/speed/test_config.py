import pytest

from sprayerd.errors import SprayerError
from tests.rigs import build_config

GPIO_VALVES = {"driver": "gpiod", "pins": list(range(9, 21)), "active_low": True}


def test_host_defaults_to_loopback():
    assert build_config(speed={"source": "agopengps", "sections": []}).speed[0].udp == ("127.0.0.1", 8888)
    for address, expected in [
        (10110, ("127.0.0.1", 10110)),
        ("0.0.0.0:99", ("0.0.0.0", 99)),
        ("[::1]:99", ("::1", 99)),
    ]:
        assert build_config(speed={"source": "nmea", "udp": address}).speed[0].udp == expected


@pytest.mark.parametrize(
    ("speed", "message"),
    [
        ({"source": "nmea"}, "exactly one of port"),
        ({"source": "nmea", "udp": 1, "port": "a"}, "exactly one of port"),
        ({"source": "nmea", "tcp": "receiver"}, "not an address"),
        ({"source": "nmea", "udp": ":8888"}, "not an address"),
        ({"source": "nmea", "udp": 70000}, "not an address"),
        ({"source": "j1939", "message": "ground"}, "no ground speed"),
        ({"source": "agopengps"}, "sections: missing"),
        ({"source": "agopengps", "sections": [4, 4]}, "sum to 8"),
        ([{"source": "agopengps", "sections": [12]}] * 2, "more than one .speed. table"),
        ({"source": "vision", "camera": 2}, "no camera 2"),
        ({"source": "wheel", "pulses_per_m": 9}, "wheel_encoder = true"),
        ({"source": "radar", "pulses_per_m": 9, "pin": 10}, "pin 10 is also in"),
        ({"source": "wheel", "pulses_per_m": 9, "reverse_pin": 4}, "pin is missing"),
        ({"source": "wheel", "pulses_per_m": 9, "pin": 4, "reverse_pin": 4}, "used twice"),
        ({"source": "wheel", "pulses_per_m": 9, "pin": 4, "reverse_pin": 5, "quadrature_pin": 6}, "not both"),
    ],
)
def test_invalid_table_is_rejected(speed, message):
    with pytest.raises(SprayerError, match=message):
        build_config(speed=speed, valves=GPIO_VALVES)
