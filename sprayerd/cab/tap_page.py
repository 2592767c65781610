"""The tap page's API."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal

import cv2
import msgspec
import numpy as np
from aiohttp import web

from sprayerd.cab.camera_images import CROP_RGB, WEED_RGB
from sprayerd.cab.http_server import Handler, build_error_response, serve_routes
from sprayerd.config.cab import CabConfig
from sprayerd.errors import SprayerError
from sprayerd.learning.session import TapSession
from sprayerd.learning.taps import CLASSES, CROP, GROUND, WEED, TapClass

UNCERTAIN_RGB = 255, 196, 0
MIN_CERTAIN_PROBABILITY = 0.65
OUTLINE_PX = 2
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class TapCommand(msgspec.Struct, tag_field="action", tag="tap"):
    image: int
    x: Fraction
    y: Fraction
    tap_class: TapClass | None = msgspec.field(name="class")  # None removes the taps near the point


class SessionCommand(msgspec.Struct):
    action: Literal["tap", "undo", "skip", "rows", "save"]


def list_tap_routes(session: TapSession) -> list[web.RouteDef]:
    def get_state(request: web.Request, body: bytes) -> web.Response:
        return web.json_response(session.get_state())

    def get_image(request: web.Request, body: bytes) -> web.Response:
        pixels = session.get_image(int(request.match_info["position"])).teacher_pixels
        return web.Response(body=cv2.imencode(".jpg", pixels)[1].tobytes(), content_type="image/jpeg")

    def get_overlay(request: web.Request, body: bytes) -> web.Response:
        return web.Response(
            body=_render_outlines(session, int(request.match_info["position"])), content_type="image/png"
        )

    def post_command(request: web.Request, body: bytes) -> web.Response:
        action = msgspec.json.decode(body, type=SessionCommand).action
        if action == "tap":
            tap = msgspec.json.decode(body, type=TapCommand)
            session.add_tap(tap.image, tap.x, tap.y, CLASSES.index(tap.tap_class) if tap.tap_class else None)
        else:
            methods = {"undo": session.undo_change, "skip": session.skip_suggestion, "rows": session.add_row_taps}
            methods.get(action, session.start_training)()
        return get_state(request, body)

    return [
        web.get("/api/learn/state", _run_in_thread(get_state)),
        web.get(r"/api/learn/image/{position:[0-9]{1,4}}", _run_in_thread(get_image)),
        web.get(r"/api/learn/overlay/{position:[0-9]{1,4}}", _run_in_thread(get_overlay)),
        web.post("/api/learn/command", _run_in_thread(post_command)),
    ]


async def serve_tap_page(session: TapSession, config: CabConfig, token: str, on_ready: Callable[[str], None]) -> None:
    """Call `on_ready` with the page's local URL, analyse the images, and serve until cancelled."""
    async with serve_routes(list_tap_routes(session), config, token) as url:
        on_ready(f"{url}learn")
        await asyncio.to_thread(session.analyse_images)
        await asyncio.Event().wait()


def _run_in_thread(handle_request: Callable[[web.Request, bytes], web.Response]) -> Handler:
    async def handle_errors(request: web.Request) -> web.Response:
        try:
            return await asyncio.to_thread(handle_request, request, await request.read())
        except (SprayerError, OSError) as error:
            return build_error_response(409, str(error))
        except (ValueError, msgspec.DecodeError) as error:
            return build_error_response(400, str(error))

    return handle_errors


def _render_outlines(session: TapSession, position: int) -> bytes:
    """Return a transparent PNG. Outlines leave the leaves visible, which the grower must identify."""
    label_map, (height_px, width_px) = session.get_label_map(position), session.get_image(position).pixels.shape[:2]
    crop_mask, weed_mask, ground_mask = (
        label_map[..., index] >= MIN_CERTAIN_PROBABILITY for index in (CROP, WEED, GROUND)
    )
    uncertain_mask = label_map.any(2) & ~(crop_mask | weed_mask | ground_mask)
    overlay = np.zeros((2 * height_px, 2 * width_px, 4), np.uint8)
    for mask, colour in ((uncertain_mask, UNCERTAIN_RGB), (crop_mask, CROP_RGB), (weed_mask, WEED_RGB)):
        smooth_mask = cv2.resize(mask * np.uint8(255), overlay.shape[1::-1]) >= 128
        outlines = cv2.findContours(smooth_mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
        cv2.drawContours(overlay, outlines, -1, (*colour[::-1], 255), OUTLINE_PX)
    return cv2.imencode(".png", overlay)[1].tobytes()
