"""The ground that the bench drives over, at a constant speed from the monotonic clock's zero."""

SPEED_MPS = 0.8
NOZZLES_RIGHT_M = [-0.875 + 0.25 * nozzle for nozzle in range(8)]
CAMERA = {"source": "picamera2", "height_m": 1.6, "ahead_m": 1.0, "hfov_deg": 77.32, "size_px": [320, 240]}
M_PER_PX = 0.008
FPS = 30

# The weed pattern is periodic. Each weed is (nozzle, metres along).
REPEAT_M = 1.6
WEEDS = [(nozzle, 0.1 + 0.2 * (3 * nozzle % 8)) for nozzle in range(8)]
WEED_RADIUS_M = 0.04

# An image with this minimum red level triggers a fault in the bench's model.
FAULT_RED_LEVELS = {"nan": 150, "crash": 200, "hang": 250}
