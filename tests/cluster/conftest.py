from tests.cab.conftest import needs_mosquitto, start_sprayer

__all__ = ["needs_mosquitto", "start_sprayer"]
