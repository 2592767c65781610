"""Edge timing, memory and CPU with the record on and five viewers, one of them stalled, against neither.

python -m benchmarks.cab_viewers [--seconds 30] [--model soy]
"""

import argparse
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import tomlkit

from benchmarks.live import SPRAYERD, read_edge_errors_ms, write_rig
from hil.bench.cab import find_free_port, wait_until
from sprayerd.config.file import load_wiring
from sprayerd.ipc.control_client import is_running, send_command

KMH = 15
ACTIVE_VIEWER_COUNT = 4
POLL_INTERVAL_S = 0.1  # as the page does
TARGET_P99_MS = 0.25


def poll_page(port, latencies_ms, image_sizes):
    """Until the daemon ends."""
    displayed_s = None
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection("127.0.0.1", port)) as connection,
    ):
        while True:
            request_s = time.monotonic()
            connection.request("GET", "/api/state")
            view = json.load(connection.getresponse())
            latencies_ms.append(1000 * (time.monotonic() - request_s))
            if "sections" in view and (created_s := view["sections"][0]["cameras"][0]) not in (None, displayed_s):
                connection.request("GET", "/api/picture/1/1")
                image_sizes.append(len(connection.getresponse().read()))
                displayed_s = created_s
            time.sleep(POLL_INTERVAL_S)


def stall_connection(port):
    """Request images until every buffer is full, and reads none."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
        while True:
            connection.sendall(b"GET /api/picture/1/1 HTTP/1.1\r\nHost: localhost\r\n\r\n" * 50)
            time.sleep(POLL_INTERVAL_S)


def measure(path, duration_s, serving):
    port, tables = find_free_port(), tomlkit.parse(path.read_text()).unwrap()
    tables |= {"cab": {"enabled": serving, "port": port}, "record": {"enabled": serving, "folder": "jobs"}}
    path.write_text(tomlkit.dumps(tables))
    path.with_name("trace.csv").unlink(missing_ok=True)
    wiring, latencies_ms, image_sizes, metrics = load_wiring(path), [], [], {}
    with subprocess.Popen([*SPRAYERD, "run", path, "--arm", "--json"], stdout=subprocess.PIPE) as daemon:
        wait_until(lambda: is_running(wiring), "the daemon")
        first = send_command(wiring, "status")
        start_s = time.monotonic()
        if serving:
            wait_until(lambda: send_command(wiring, "status")["cab_url"], "the page")
            metrics["ready_to_page_s"] = round(time.monotonic() - start_s, 1)
            viewers = [(poll_page, port, latencies_ms, image_sizes)] * ACTIVE_VIEWER_COUNT + [(stall_connection, port)]
            for target, *arguments in viewers:
                threading.Thread(target=target, args=arguments, daemon=True).start()
        time.sleep(start_s + duration_s - 2 - time.monotonic())
        pids = [pid for key in ("pid", "valve_pid", "service_pid") if (pid := send_command(wiring, "status")[key])]
        processes = [psutil.Process(pid) for pid in pids]
        metrics["rss_mb"] = [round(process.memory_full_info().rss / 1e6) for process in processes]
        metrics["pss_mb"] = [round(process.memory_full_info().pss / 1e6) for process in processes]
        metrics["cores"] = [round(sum(process.cpu_times()[:2]) / (duration_s - 2), 2) for process in processes]
        status = json.loads(daemon.communicate()[0])
    errors_ms = read_edge_errors_ms(path)
    metrics |= {
        "edges": len(errors_ms),
        **{f"error_ms_p{p}": round(np.percentile(errors_ms, p), 3) for p in (50, 99, 100)},
    }
    metrics |= {key: status["totals"][key] for key in ("unseen_m2", "late_sprays", "lease_lapses", "looks")}
    metrics["realtime"] = "no_realtime" not in str(first["faults"] + status["faults"])
    if serving:
        metrics["state_ms_p99"] = round(np.percentile(latencies_ms, 99), 1)
        metrics["pictures_per_s"] = round(len(image_sizes) / ACTIVE_VIEWER_COUNT / duration_s, 1)
        metrics["recorded_mb"] = round(sum(file.stat().st_size for file in path.with_name("jobs").rglob("*")) / 1e6)
    return metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--model", default="soy")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        path = write_rig(Path(directory), 1, KMH, arguments.seconds, arguments.model, every_nth_frame=1)
        print("alone", json.dumps(measure(path, arguments.seconds, False)), flush=True)
        print("watched", json.dumps(metrics := measure(path, arguments.seconds, True)))
    sys.exit(metrics["error_ms_p99"] > TARGET_P99_MS or metrics["unseen_m2"] > 0)


if __name__ == "__main__":
    main()
