"""Assignment of roles to classes: from the options, from unambiguous names, or by prompting."""

import sys
from collections.abc import Sequence
from typing import cast, get_args

from sprayerd.datasets.class_names import Category, categorize_names, is_weed
from sprayerd.detectors.model.metadata import Role
from sprayerd.errors import SprayerError

ALL_CLASSES = "all"
CATEGORY_ROLES: dict[Category, Role] = {"crop": "protect", "weed": "spray", "ground": "ignore"}
OPTIONS_HINT = f"Name the crop with --protect NAME, or the weeds with --spray NAME, or give --spray {ALL_CLASSES}."


def infer_roles(classes: Sequence[str]) -> dict[str, Role]:
    """Return the role of each class whose name determines it; omit the other classes."""
    return {name: CATEGORY_ROLES[category] for name, category in categorize_names(classes).items()}


def prompt_for_roles(classes: Sequence[str], hint: str = OPTIONS_HINT) -> dict[str, Role]:
    """Ask for each role at a terminal. Without one, raise SprayerError with `hint`, the options to give."""
    from rich.console import Console
    from rich.prompt import Prompt
    from rich.text import Text

    error = SprayerError(f"cannot infer the role (spray or protect) of: {', '.join(classes)}. {hint}")
    if classes and not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise error
    console, choices = Console(stderr=True), list(get_args(Role))
    try:
        return {
            name: cast(Role, Prompt.ask(Text(f"Role of {name}"), console=console, choices=choices)) for name in classes
        }
    except EOFError:
        raise error from None


def apply_role_options(classes: Sequence[str], spray: Sequence[str], protect: Sequence[str]) -> dict[str, Role]:
    """Given only one of `spray` and `protect`, the remaining plant classes take the other role."""
    keys = {name.casefold() for name in classes}
    spray_keys, protect_keys = ({name.casefold() for name in names} for names in (spray, protect))
    if unknown_names := sorted((spray_keys - {ALL_CLASSES} | protect_keys) - keys):
        raise SprayerError(f"the data has no class {unknown_names[0]!r}. The classes are: {', '.join(classes)}.")
    if conflicts := sorted(spray_keys & protect_keys):
        raise SprayerError(f"--spray and --protect both name {conflicts[0]!r}")
    sprays_remainder = not spray or ALL_CLASSES in spray_keys - keys
    categories = categorize_names(classes)

    def get_role(name: str) -> Role:
        if name.casefold() in spray_keys | protect_keys:
            return "spray" if name.casefold() in spray_keys else "protect"
        if categories.get(name) == "ground":
            return "ignore"
        if sprays_remainder:
            return "spray"
        # A protected weed would withhold spray from the targets next to it.
        return "ignore" if protect or is_weed(name, include_species=False) else "protect"

    return {name: get_role(name) for name in classes}


def assign_roles(classes: Sequence[str], spray: Sequence[str], protect: Sequence[str]) -> dict[str, Role]:
    """Return the default roles of a new model, in the order of `classes`. At least one is `spray`."""
    if spray or protect:
        roles = apply_role_options(classes, spray, protect)
    else:
        roles = infer_roles(classes)
        roles |= prompt_for_roles([name for name in classes if name not in roles])
    if "spray" not in roles.values():
        raise SprayerError(f"no class would be sprayed: name one with --spray. The classes are: {', '.join(classes)}.")
    return {name: roles[name] for name in classes}
