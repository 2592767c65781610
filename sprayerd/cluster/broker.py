"""The connection to the MQTT broker."""

import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from sprayerd.config.cab import BoomConfig
from sprayerd.errors import SprayerError

KEEPALIVE_S = 2
CONNECT_TIMEOUT_S = 2.0


class BrokerConnection:
    """A single-use connection. Topics exclude the boom's prefix."""

    def __init__(self, config: BoomConfig, node_id: str, on_message: Callable[[str, bytes], None]) -> None:
        """May block on disk I/O. `on_message` is called on the network thread."""
        self._config, self._message_callback = config, on_message
        self._prefix = f"sprayerd/{config.name}/"
        self.is_connected = False
        self._reject_reason, self._disconnected = "", threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"sprayerd-{node_id}", reconnect_on_failure=False)
        client.connect_timeout = CONNECT_TIMEOUT_S
        client.on_connect, client.on_message = self._on_connect, self._on_message
        client.on_disconnect = lambda *_: self._disconnected.set()
        client.will_set(f"{self._prefix}gone/{config.section}", node_id)
        if config.password_file:
            password = config.password_file.read_text("utf-8-sig", "replace").rstrip("\r\n")
            client.username_pw_set(config.username, password)
        if config.uses_tls:
            try:
                context = ssl.create_default_context(cafile=config.ca_file)
                if config.certificate_file:
                    context.load_cert_chain(config.certificate_file, config.key_file, password="")
            except OSError as error:
                raise SprayerError(f"boom.ca_file, certificate_file or key_file cannot be used: {error}") from error
            client.tls_set_context(context)

    def run(self) -> str:
        """Connect, block until disconnected, and return the reason."""
        endpoint = f"{self._config.broker} port {self._config.broker_port}"
        try:
            self._client.connect(self._config.broker, self._config.broker_port, KEEPALIVE_S)
        except ssl.SSLCertVerificationError as error:
            return f"the certificate of {endpoint} is not trusted: {error.verify_message}"
        except (OSError, UnicodeError) as error:
            return f"{endpoint}: {getattr(error, 'strerror', None) or error}"
        if isinstance(connection := self._client.socket(), socket.socket):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # paho confines writes to one thread, as TLS requires, only under loop_start.
        self._client.loop_start()
        self._disconnected.wait()
        self._client.loop_stop()
        return (
            f"{endpoint} rejected the connection: {self._reject_reason}"
            if self._reject_reason
            else f"{endpoint} closed the connection"
        )

    def publish(self, topic: str, payload: bytes) -> MQTTMessageInfo:
        return self._client.publish(self._prefix + topic, payload)

    def set_subscription(self, topic: str, *, enabled: bool) -> None:
        (self._client.subscribe if enabled else self._client.unsubscribe)(self._prefix + topic)

    def _on_connect(self, client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if reason.is_failure:
            self._reject_reason = str(reason).lower()
        else:
            for topic in ("report/+", "gone/+", "jobs/+/all", f"jobs/+/to/{self._config.section}"):
                self.set_subscription(topic, enabled=True)
            self.is_connected = True

    def _on_message(self, client: Client, _data: Any, message: MQTTMessage) -> None:
        if not message.retain:
            self._message_callback(message.topic.removeprefix(self._prefix), bytes(message.payload))
