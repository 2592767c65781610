"""Operator prompts, written to standard error. Standard input may be a pipe."""

import math
import re
import sys
from typing import Protocol

from sprayerd.errors import SprayerError

MAX_ANSWER_LENGTH = 20_000


class EndOfInputError(SprayerError):
    """Standard input has ended."""


class Console(Protocol):
    def print_message(self, text: str) -> None: ...

    def read_answer(self, question: str, choices: dict[str, str]) -> str:
        """`choices` has the answer for each button's label. It is empty if the answer is typed."""


console: Console | None = None  # replaces the terminal, for the cab's set-up page


def print_message(text: str) -> None:
    if console:
        console.print_message(text)
    else:
        print(text, file=sys.stderr, flush=True)


def prompt_text(question: str, alternative_option: str = "") -> str:
    """`alternative_option` is the command-line option that replaces this prompt in a script."""
    if console:
        choices = {"Enter": ""} if "press enter" in question.lower() else {}
        return console.read_answer(question, choices | ({"Skip": "s"} if "type s to skip" in question else {})).strip()
    print(question, end=" ", file=sys.stderr, flush=True)
    answer = sys.stdin.readline(MAX_ANSWER_LENGTH)
    if not answer:
        print_message("")
        hint = alternative_option and f", or give {alternative_option}"
        raise EndOfInputError(f"standard input ended with no answer; run this at a terminal{hint}")
    return answer.strip()


def prompt_confirmation(question: str, *, default: bool, alternative_option: str = "") -> bool:
    if console:
        return console.read_answer(question, {"Yes": "y", "No": "n"}) == "y"
    while (answer := prompt_text(f"{question} [{'Y/n' if default else 'y/N'}]", alternative_option).lower()) not in (
        "",
        "y",
        "yes",
        "n",
        "no",
    ):
        print_message("Type y or n.")
    return answer.startswith("y") if answer else default


def prompt_number(question: str, alternative_option: str = "") -> float:
    while (value := prompt_optional_number(question, alternative_option)) is None:
        print_message("Type a number.")
    return value


def prompt_optional_number(question: str, alternative_option: str = "") -> float | None:
    while answer := prompt_text(question, alternative_option):
        try:
            # Accept a decimal comma (1,25) unless it may be a thousands separator (1,250).
            return parse_numbers(re.sub(r"^([^,.]*),(\d{1,2})$", r"\1.\2", answer), 1)[0]
        except SprayerError as error:
            print_message(str(error))
    return None


def parse_numbers(text: str, expected_count: int | None = None) -> list[float]:
    """Parse numbers separated by commas, spaces or semicolons."""
    try:
        values = [float(token) for token in re.findall(r"[^\s,;]+", text.replace("−", "-"))]
    except ValueError:
        values = []
    if not values or len(values) != (expected_count or len(values)) or not all(map(math.isfinite, values)):
        expected = "a number" if expected_count == 1 else f"{expected_count or 'a list of'} comma-separated numbers"
        raise SprayerError(f"{text[:60]!r} is not {expected}; write decimals with a point")
    return values
