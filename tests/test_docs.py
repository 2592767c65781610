"""The manual matches the code."""

import re
from pathlib import Path

import pytest
import tomlkit
from pydantic import TypeAdapter

from sprayerd.config.file import validate_config
from sprayerd.config.root import REGISTRIES, Config
from sprayerd.core.faults import FAULT_TABLE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("models/*.md"))]


def test_fault_table_matches_the_code():
    rows = [
        f"| `{fault.value}` | {entry.text} | {entry.effect.value} | {entry.remedy} |"
        for fault, entry in FAULT_TABLE.items()
    ]
    assert re.findall(r"^\| `[a-z_]+` \|.*", (ROOT / "docs/operating.md").read_text(), re.M) == rows


def test_every_config_key_is_documented():
    words = set(re.findall(r"\w+", " ".join(page.read_text() for page in PAGES)))
    models = [registry.load_model(name) for registry in REGISTRIES.values() for name in registry.list_names()]
    schemas = [TypeAdapter(model).json_schema() for model in [Config, *models]]
    tables = [table for schema in schemas for table in [schema, *schema.get("$defs", {}).values()]]
    keys = {key for table in tables for key in table.get("properties", ())}
    assert len(keys) > 100
    assert keys - words == set()


def test_the_complete_example_loads():
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S)[1]
    assert len(validate_config(tomlkit.parse(example).unwrap(), Path("example.toml")).nozzles.right_m) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
