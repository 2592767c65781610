"""The messages from a task's process to the set-up server, as lines of JSON. Each answer is a JSON string."""

import msgspec


class TextMessage(msgspec.Struct, tag=True):
    text: str


class PromptMessage(msgspec.Struct, tag=True):
    text: str
    choices: dict[str, str]  # the answer for each button's label; empty if the answer is typed


class ImageMessage(msgspec.Struct, tag=True):
    jpeg: bytes
    captions: list[tuple[str, str]]  # the level of a `DiagnosticResult`, and text


class FailureMessage(msgspec.Struct, tag=True):
    text: str


TaskMessage = TextMessage | PromptMessage | ImageMessage | FailureMessage
