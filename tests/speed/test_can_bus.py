import can
import pytest

from sprayerd.config.speed import CanConfig
from sprayerd.errors import SprayerError
from sprayerd.speed.can_bus import CanSpeed
from tests.speed.senders import encode_isobus, encode_j1939, open_source, read_samples

WHEEL_ID, GROUND_ID, SELECTED_ID, VEHICLE_ID, GEAR_ID = "0CFE48", "0CFE49", "0CF022", "18FEF1", "18F005"


@pytest.fixture
def decode_speeds(tmp_path):
    def decode_log(frames, source="isobus", **overrides):
        lines = [f"({at_s:.3f}) can0 {name}#{data.hex()}\n" for at_s, name, data in frames]
        (tmp_path / "a.log").write_text("".join(lines))
        return [
            round(sample.speed_mps, 2)
            for sample in read_samples({"source": source, "path": tmp_path / "a.log"} | overrides)
        ]

    return decode_log


def test_truck_log_yields_speeds_of_one_sender(shared):
    samples = read_samples({"source": "j1939", "path": shared / "data/logs/truck.candump"})
    assert [round(3.6 * sample.speed_mps, 2) for sample in samples] == [20.42, 20.21, 20.58]


def test_direction_zero_is_reverse(decode_speeds):
    frames = [(2 * i, WHEEL_ID + "F0", encode_isobus(1.5, direction)) for i, direction in enumerate((1, 0, 3))]
    assert decode_speeds(frames) == [1.5, -1.5, 1.5]


def test_unsigned_radar_uses_the_wheel_direction(decode_speeds):
    assert decode_speeds(
        [(0, WHEEL_ID + "F0", encode_isobus(1.2, 0)), (0.01, GROUND_ID + "F0", encode_isobus(1, 3))], message="ground"
    ) == [-1]


def test_highest_priority_message_is_used_and_fails_over_before_timeout(decode_speeds):
    def build_frames(step):
        ground = encode_isobus(2) if step < 3 else b"\xff" * 8
        return [(step / 10, GROUND_ID + "F0", ground), (step / 10 + 0.01, WHEEL_ID + "F0", encode_isobus(2.2))]

    log = [frame for step in range(8) for frame in build_frames(step)]
    assert decode_speeds(log) == [2] * 3 + [2.2] * 3
    assert decode_speeds(log, message="wheel") == [2.2] * 8
    assert decode_speeds([(0, SELECTED_ID + "F0", encode_isobus(2.1)), *build_frames(0)]) == [2.1]


def test_two_senders_are_never_mixed(decode_speeds):
    log = [(i / 20, VEHICLE_ID + ("17" if i % 2 else "00"), encode_j1939(1 if i % 2 else 2)) for i in range(6)]
    assert decode_speeds(log, "j1939") == [2] * 3
    assert decode_speeds(log, "j1939", sender=0x17) == [1] * 3


def test_gear_sets_the_j1939_sign(decode_speeds):
    log = []
    for step, gear in enumerate((2, -1, 0, 1)):
        log += [
            (step, GEAR_ID + "03", bytes([0, 0, 0, 125 + gear, 0, 0, 0, 0])),
            (step, VEHICLE_ID + "00", encode_j1939(1)),
        ]
    assert decode_speeds(log, "j1939") == [1, -1, -1, 1]


def test_error_codes_are_not_speeds(decode_speeds):
    assert decode_speeds([(0, WHEEL_ID + "F0", b"\x00\xfb" + bytes(6)), (1, WHEEL_ID + "F0", encode_isobus(1))]) == [1]


def test_truncated_log_is_accepted_and_corrupt_log_is_rejected(tmp_path):
    line, table = (
        f"(1.0) can0 {WHEEL_ID}F0#{encode_isobus(1).hex()}\r\n",
        {"source": "isobus", "path": tmp_path / "a.log"},
    )
    table["path"].write_text("\ufeffcaptured on Monday\n\n" + line + line[:14])
    assert len(read_samples(table)) == 1
    table["path"].write_text(line + "(2.0) can0 what\n" + line)
    with pytest.raises(SprayerError, match="cannot parse"):
        open_source(table)


def test_adapter_is_opened_with_configured_options(monkeypatch):
    def raise_os_error(*arguments, **options):
        raise OSError(f"{arguments} {options['bitrate']}")

    monkeypatch.setattr("can.Bus", raise_os_error)
    with pytest.raises(SprayerError, match=r"\('vcan3', 'slcan'\) 500000"):
        next(
            open_source(
                {"source": "j1939", "interface": "slcan", "channel": "vcan3", "bitrate": 500000}
            ).generate_readings(0)
        )


CANDUMP_LAYOUTS = {
    "-L": "({unix}) can0 {id}#{packed}",
    "-L -x": "({unix}) can0 {id}#{packed} R",
    "-L, CAN FD": "({unix}) can0 {id}##1{packed}00000000",
    "-ta": " ({unix})  can0  {id}   [8]  {columns}",
    "-tz": " ({zero})  can0  {id}   [8]  {columns}",
    "-td": " ({delta})  can0  {id}   [8]  {columns}",
    "-tA": " (2026-06-01 23:59:{zero:.6})  can0  {id}   [8]  {columns}",
    "-ta -x -a": " ({unix})  can0  RX - -  {id}  [08]  {columns}   '.3`.. .'",
    "-tz -c": " ({zero})  \x1b[1m\x1b[31mcan0\x1b[0m  {id}   [8]  {columns}",
    "-tz -i": " ({zero})  can0  {id}   [8]  {binary}",
    "-tz -S": " ({zero})  can0  {id}   [8]  {swapped}",
    "-tz -8": " ({zero})  can0  {id}   {{E}}  {columns}",
}


@pytest.mark.parametrize("layout", CANDUMP_LAYOUTS)
def test_every_candump_layout_gives_the_same_samples(layout, tmp_path):
    lines = []
    for index in range(20):
        at_s, data = 0.1 * (index // 2) + 0.03 * (index % 2), encode_j1939(1 + index // 2 / 10)
        fields = {
            "unix": f"{1.7e9 + at_s:.6f}",
            "zero": f"{at_s:09.6f}" if layout == "-tA" else f"{at_s:010.6f}",
            "delta": f"{(0.03 if index % 2 else 0.07) * bool(index):010.6f}",
            "id": "0CF00400" if index % 2 else "18FEF100",
            "packed": data.hex().upper(),
            "columns": data.hex(" ").upper(),
            "binary": " ".join(f"{byte:08b}" for byte in data),
            "swapped": data[::-1].hex("`").upper(),
        }
        lines.append(CANDUMP_LAYOUTS[layout].format(**fields) + "\n")
    (tmp_path / "a.log").write_text("".join(lines) + lines[0][:-7])
    samples = read_samples({"source": "j1939", "path": tmp_path / "a.log"})[:10]
    assert [sample.at_s for sample in samples] == pytest.approx([index / 10 for index in range(10)], abs=1e-5)
    assert [sample.speed_mps for sample in samples] == pytest.approx([1 + index / 10 for index in range(10)], abs=2e-3)


def test_frames_without_a_speed_are_skipped_and_concatenated_logs_continue(tmp_path):
    lines = [f" ({index:03}.000000)  can0  18FEF100   [8]  {encode_j1939(2).hex(' ')}\n" for index in range(4)]
    lines[2:2] = [
        " (001.100000)  can0       123   [4]  remote request\n",
        "(1.2) can0 123#R4\n",
        " (001.300000)  can0  20000004   [8]  00 04 00 00 00 00 00 00   ERRORFRAME\n",
        "\tcontroller-problem{rx-error-warning}\n",
        "DROPCOUNT: dropped 1 CAN frame on 'can0' socket (total drops 1)\n",
    ]
    (tmp_path / "a.log").write_text("".join(lines + lines[:2] + lines[-2:]))
    samples = read_samples({"source": "j1939", "path": tmp_path / "a.log"})
    assert [sample.at_s for sample in samples] == [0, 1, 2, 3, 3, 4, 5, 6]


def test_candump_without_timestamps_is_rejected(tmp_path):
    (tmp_path / "a.log").write_text("  can0  18FEF100   [8]  FF 33 07 FF FF FF FF FF\n")
    with pytest.raises(SprayerError, match="no timestamp; record with `candump -L`"):
        open_source({"source": "j1939", "path": tmp_path / "a.log"})


@pytest.mark.parametrize("suffix", [".asc", ".blf", ".trc"])
def test_vendor_logs_are_read(suffix, tmp_path):
    with can.Logger(path := tmp_path / f"a{suffix}") as logger:
        for index in range(3):
            logger(can.Message(1.7e9 + index / 10, 0x18FEF100, data=encode_j1939(2), channel=0))
    samples = read_samples({"source": "j1939", "path": path})
    assert [(round(sample.at_s, 3), round(sample.speed_mps, 2)) for sample in samples] == [(0, 2), (0.1, 2), (0.2, 2)]


def test_candump_in_utf16_is_read(tmp_path):
    path = tmp_path / "can.log"
    path.write_text("(5.0) can0 0CFE49F0#C40900000000FF01\r\n(5.1) can0 0CFE49F0#E80300000000FF01\r\n", "utf-16")
    samples = CanSpeed(CanConfig(source="isobus", path=path), 0).generate_readings(0.0)
    assert [sample.speed_mps for sample in samples] == [2.5, 1.0]
