"""Serialized keys are independent of Python identifiers."""

import json
from dataclasses import dataclass
from pathlib import Path

from sprayerd.core.coverage.totals import CoverageTotals, Reason
from sprayerd.recording import codec
from sprayerd.recording.job import JobRecord
from sprayerd.recording.schemas import SCHEMAS, MessageSchema


def collect_names():
    """Return every topic, and for each schema its keys and enumerated values."""
    names = {"totals": list(CoverageTotals().to_dict()), "reasons": [reason.value for reason in Reason]}
    names["topics"] = [schema.topic for schema in SCHEMAS.values()]
    names |= {schema.name: schema.keys.split() for schema in SCHEMAS.values()}
    for message_type in [JobRecord, *(key for key, schema in SCHEMAS.items() if schema.topic not in ("", "/look"))]:
        schema = json.loads(codec.build_json_schema(message_type))
        for definition in [schema, *schema["$defs"].values()]:
            names |= {"fault codes": definition["enum"]} if "enum" in definition else {}
            for key, value in definition.get("properties", {}).items():
                names |= {f"{definition['title']}.{key}": value["enum"]} if "enum" in value else {}
    return names


def test_no_stored_name_has_changed():
    names = collect_names()
    for group, expected in json.loads(Path(__file__).with_name("stored_names.json").read_text()).items():
        assert [name for name in names[group] if name in expected] == expected, group


def test_a_renamed_field_keeps_its_stored_key(monkeypatch):
    @dataclass(frozen=True)
    class Renamed:
        time_s: float
        frame_count: int = 1

    monkeypatch.setitem(SCHEMAS, Renamed, MessageSchema("FramesDropped", "at_s count", "/frames_dropped"))
    assert codec.encode_message(Renamed(2.0, 3)) == b'{"at_s":2.0,"count":3}'
    assert codec.decode_message(Renamed, b'{"at_s":2.0,"count":3}') == Renamed(2.0, 3)
