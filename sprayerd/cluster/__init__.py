"""Several computers on one boom, joined by MQTT."""
