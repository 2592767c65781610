"""Debounces switch contacts and maps them to input states.

Every switch is wired so that closed permits spraying: a broken wire reads as master off, no pressure, or boom raised.
"""

from sprayerd.valves.driver import InputName

DEBOUNCE_S = 0.02


class SwitchDebouncer:
    def __init__(self) -> None:
        self._stable_contacts: dict[InputName, bool] = {}
        self._differs_since_s: dict[InputName, float] = {}

    def update(self, contacts: dict[InputName, bool], now_s: float) -> dict[InputName, bool]:
        """Return whether each input is active. A change must last DEBOUNCE_S, as valve coils induce noise."""
        for name, is_closed in contacts.items():
            if self._stable_contacts.setdefault(name, is_closed) == is_closed:
                self._differs_since_s.pop(name, None)
            elif now_s - self._differs_since_s.setdefault(name, now_s) >= DEBOUNCE_S:
                self._stable_contacts[name] = is_closed
                del self._differs_since_s[name]
        return {name: is_closed != (name == "boom_raised") for name, is_closed in self._stable_contacts.items()}
