"""Exceptions in the threads that link the main process to a real service process."""

import time
from contextlib import closing

import pytest

from hil.bench.cab import wait_until
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.faults import Fault
from sprayerd.daemon.cluster_lease_guard import ClusterLeaseGuard
from sprayerd.daemon.service_link import ServiceLink
from sprayerd.daemon.service_process import ServiceProcess
from tests.rigs import build_config


def raise_error(*_):
    raise RuntimeError("injected failure")


def create_link(**tables):
    settings = build_config(cab={"port": 0}, **tables)
    controller = Controller(build_rig(settings))
    return ServiceLink(settings, controller.rig, None, dict, raise_error, raise_error), controller


@pytest.mark.parametrize("method", ["_drain_items", "_drain_frames", "_handle_message"])
def test_a_failed_sender_or_reader_is_reported_as_a_fault(monkeypatch, method):
    monkeypatch.setattr(ServiceLink, method, raise_error)
    link, controller = create_link()
    with closing(link):
        link.on_start(time.monotonic())
        (change,) = wait_until(lambda: link.poll(time.monotonic(), controller), "the fault")
    assert (change.fault, change.detail) == (Fault.SERVICE_LOST, "RuntimeError: injected failure")


def test_a_failed_supervisor_stops_the_daemon(monkeypatch):
    monkeypatch.setattr(ServiceProcess, "__init__", raise_error)
    monkeypatch.setattr(ClusterLeaseGuard, "renew_lease", raise_error)
    broker = {"broker": "127.0.0.1", "username": "sprayer", "password_file": "password"}
    link, controller = create_link(boom={"sections": ["left", "right"], "section": "left", **broker})
    with closing(link), pytest.raises(RuntimeError, match="injected failure"):
        link.on_start(time.monotonic())
        wait_until(lambda: link.poll(time.monotonic(), controller), "the exception")
