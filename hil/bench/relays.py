"""Relay boards on a pty. They emulate transmission time, and latch their relays with no watchdog."""

import struct
import time

from hil.bench.device import Device
from hil.bench.wire import FakeSerialPort, SerialDevice

SWITCHES = ("master_switch", "pressure_ok", "boom_raised")


class RelayBoard(SerialDevice, Device):
    def __init__(self, directory, valve_count, driver, baud):
        super().__init__(valve_count)
        self.byte_s = 10 / baud
        self.serial_port = FakeSerialPort(directory / "relays", self._receive_bytes)
        self.table = {"driver": driver, "port": str(self.serial_port.link), "alarm_channel": valve_count + 1}

    def _set_relay(self, at_s, relay, on):
        if relay < self.valve_count:
            self._record_change(at_s, relay, on)
        elif relay == self.valve_count:
            self.alarm = on

    def reset(self):
        for relay in range(self.valve_count + 1):
            self._set_relay(time.monotonic(), relay, False)


class LcusBoard(RelayBoard):
    def __init__(self, directory, valve_count):
        self._last_bytes, self._line_idle_s = b"", 0.0
        super().__init__(directory, valve_count, "lcus", 9600)

    def _receive_bytes(self, data, at_s):
        for byte in data:
            self._line_idle_s = max(self._line_idle_s, at_s) + self.byte_s
            self._last_bytes = command = self._last_bytes[-3:] + bytes([byte])
            if len(command) == 4 and command[0] == 0xA0 and command[2] < 2 and sum(command[:3]) % 256 == command[3]:
                self._set_relay(self._line_idle_s, command[1] - 1, bool(command[2]))


def append_crc(body):
    crc = 0xFFFF
    for byte in body:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0xA001 * (crc & 1)
    return body + crc.to_bytes(2, "little")


class ModbusBoard(RelayBoard):
    """Functions 2 and 15, written from the specification so as to share nothing with pymodbus."""

    def __init__(self, directory, valve_count, baud=9600, address=1, switches=False):
        self.address, self.relay_count, self._contacts = address, valve_count + 1, 0
        super().__init__(directory, valve_count, "modbus", baud)
        self.table |= {"baud": baud, "address": address}
        if switches:
            self.table |= {f"{name}_input": number for number, name in enumerate(SWITCHES, 1)}

    def set_contacts(self, mask):
        self._contacts = mask

    def _receive_bytes(self, frame, at_s):
        if len(frame) < 8 or append_crc(frame[:-2]) != frame or frame[0] != self.address:
            return
        function, start_index, count = struct.unpack(">BHH", frame[1:6])
        received_s = at_s + (len(frame) + 3.5) * self.byte_s
        if function == 2:
            reply = frame[:2] + bytes([1, self._contacts >> start_index & (1 << count) - 1])
        elif function == 15 and start_index + count <= self.relay_count:
            reply, bits = frame[:6], int.from_bytes(frame[7:-2], "little")
            for relay in range(count):
                self._set_relay(received_s, start_index + relay, bool(bits >> relay & 1))
        else:
            reply = bytes([self.address, function | 0x80, 2])
        time.sleep(max(0.0, received_s + 0.001 + (len(reply) + 2) * self.byte_s - time.monotonic()))
        self.serial_port.write(append_crc(reply))
