"""`sprayerd run`."""

import os
import signal
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from sprayerd.cli.options import DEFAULT_CONFIG, AsJson, ConfigPath, RecordPath

app = typer.Typer()


@app.command("run", rich_help_panel="Spraying")
def run_daemon(
    path: ConfigPath = DEFAULT_CONFIG,
    arm: Annotated[bool, typer.Option("--arm", help="Start armed. For the bench: valves may open at once.")] = False,
    pulses: Annotated[Path | None, typer.Option(help="Write the valve edges here as CSV.")] = None,
    record: RecordPath = None,
    as_json: AsJson = False,
) -> None:
    """Run the daemon. It starts disarmed."""
    from sprayerd.api.configuration import load_config
    from sprayerd.cli.output import print_totals
    from sprayerd.daemon.job_loader import JobLoader
    from sprayerd.daemon.main_loop import Daemon
    from sprayerd.export.output_files import check_run_outputs, list_input_paths
    from sprayerd.pipeline.change_log import ChangeLogger
    from sprayerd.pipeline.log_writer import LogWriter
    from sprayerd.pipeline.observer import Observer
    from sprayerd.pipeline.pulses import PulseCsvWriter
    from sprayerd.recording.factory import prepare_recorder

    config = load_config(path)
    check_run_outputs(pulses, record, None, list_input_paths(config))
    with ExitStack() as stack:
        observers: list[Observer] = [ChangeLogger()]
        log_writer = stack.enter_context(closing(LogWriter()))
        job_loader = JobLoader(config, prepare_recorder, record, starts_armed=arm)
        daemon = Daemon(config, log_writer, observers, job_loader=job_loader)

        daemon.allows_setup = not (pulses or record)

        def stop_daemon(signal_number: int, _: object) -> None:
            daemon.setup_cab = None
            daemon.ends_job, daemon.is_stopping = signal_number == signal.SIGINT, True

        if pulses:
            observers.append(stack.enter_context(closing(PulseCsvWriter(pulses))))
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, stop_daemon)
        status = daemon.run(arm=arm)
    if cab := daemon.setup_cab:
        import asyncio

        from sprayerd.cab.setup.server import SetupServer

        asyncio.run(SetupServer(path.absolute(), len(config.camera)).serve(cab, lambda: daemon.setup_cab is None))
    if daemon.setup_cab:  # start again with the changed file, and never armed
        os.execv(sys.executable, [sys.executable, "-m", "sprayerd", "run", str(path), *(["--json"] if as_json else [])])
    print_totals(status, as_json)
