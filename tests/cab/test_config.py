from pathlib import Path

import pytest

from sprayerd.config.file import validate_config
from sprayerd.errors import SprayerError
from tests.rigs import build_tables

BOOM = {"sections": ["left", "right"], "section": "left", "broker": "cab", "username": "u", "password_file": "p"}


def load_tables(**tables):
    return validate_config(build_tables() | tables, Path("/etc/rig/sprayerd.toml"))


def test_defaults_use_loopback_and_tls():
    config = load_tables(boom=BOOM)
    assert (config.cab.listen, config.cab.needs_token) == ("127.0.0.1", False)
    assert load_tables(cab={"listen": "::"}).cab.needs_token
    assert (config.boom.uses_tls, config.boom.broker_port) == (True, 8883)
    assert config.boom.password_file == Path("/etc/rig/p")


@pytest.mark.parametrize("change", [{"tls": False}, {"broker": "localhost"}, {"broker": "::1"}])
def test_tls_is_disabled_only_on_loopback_or_explicitly(change):
    boom = load_tables(boom=BOOM | change).boom
    assert (boom.uses_tls, boom.broker_port) == (False, 1883)


@pytest.mark.parametrize(
    ("tables", "expected_text"),
    [
        ({"cab": {"listen": "0.0.0.0:80"}}, "is not an address"),
        ({"cab": {"port": 70000}}, "cab.port: 70000 is out of range"),
        ({"cab": {"token": "secret"}}, "unknown key"),
        ({"cab": {"key_file": "key"}}, "both certificate_file and key_file"),
        ({"boom": BOOM | {"section": "middle"}}, "not one of sections: left, right"),
        ({"boom": BOOM | {"sections": ["left", "left"]}}, "twice"),
        ({"boom": BOOM | {"name": "a/#"}}, "cannot be a name"),
        ({"boom": BOOM | {"broker": "mqtt://cab"}}, "only a host name"),
        ({"boom": BOOM | {"broker": "cab:1883"}}, "only a host name"),
        ({"boom": BOOM | {"password_file": None}}, "both username and password_file"),
        ({"boom": BOOM | {"password_file": None, "username": None}}, "could arm the boom"),
        ({"boom": BOOM | {"tls": False, "ca_file": "ca"}}, "unused"),
    ],
)
def test_invalid_config_reports_the_cause(tables, expected_text):
    with pytest.raises(SprayerError, match=expected_text):
        load_tables(**tables)
