"""The calls of RPi.GPIO that the driver makes."""  # noqa: N999

import header_pins

BCM, OUT, IN, PUD_OFF, PUD_UP = 11, 0, 1, 20, 22
_outputs, _pulls = set(), {}


def setwarnings(on):
    pass


def setmode(mode):
    assert mode == BCM


def setup(pin, direction, pull_up_down=PUD_OFF, initial=0):
    if direction == OUT:
        _outputs.add(pin)
        output(pin, initial)
    else:
        _pulls[pin] = pull_up_down


def output(pin, level):
    if pin not in _outputs:
        raise RuntimeError("The GPIO channel has not been set up as an OUTPUT")
    header_pins.set_level(pin, int(level))


def input(pin):
    return int(header_pins.is_high(pin, _pulls[pin] == PUD_UP))


def cleanup(pins):
    for pin in _outputs.intersection(pins):
        _outputs.remove(pin)
        header_pins.set_level(pin, "z")
