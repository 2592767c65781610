"""Opens the source that a [speed] table names."""

from sprayerd.config.speed import SpeedConfig, WheelConfig
from sprayerd.plugins import create_backend
from sprayerd.speed.source import SpeedSource


def open_speed_source(config: SpeedConfig, priority: int) -> SpeedSource:
    """`priority` is the index of the source in priority order; 0 is the highest."""
    source: SpeedSource = create_backend(config, f'the "{config.source}" speed source', priority)
    return source


def open_wheel(config: WheelConfig, priority: int) -> SpeedSource:
    if config.pin is None:
        from sprayerd.speed.wheel import BoardWheel

        return BoardWheel(config, priority)
    from sprayerd.speed.wheel_gpio import GpioWheel  # gpiod exists only on Linux

    return GpioWheel(config, priority)
