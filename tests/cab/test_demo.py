import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress

import numpy as np
import pytest

from hil.bench.cab import wait_until
from sprayerd.simulation.endless_demo import LoopingDrive


@pytest.mark.parametrize("options", [[], ["--phone"]], ids=["loopback", "phone"])
def test_the_demo_serves_the_page_until_it_is_stopped(tmp_path, options):
    argv = [sys.executable, "-m", "sprayerd", "demo", "--keep-driving", "--length-m", "1", "--json", *options]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
        try:
            output = ""
            while not (match := re.search(r"cab page +at=(\S+)", output)):
                output += next(demo.stderr)
            url = match[1]
            assert ("█" in output) == bool(options)
            if options:
                with pytest.raises(urllib.error.HTTPError, match="401") as rejection:
                    opener.open(url + "api/state")
                rejection.value.close()
                opener.addheaders = [("Authorization", "Bearer " + re.search(r"#token=(\S+)", output)[1])]

            def has_driven_laps():
                with suppress(OSError), opener.open(url + "api/state") as response:
                    view = json.load(response)
                    return view["covered_ha"] > 4e-4 and view["commanded_l"] and view["sections"][0]["cameras"][0]

            wait_until(has_driven_laps, "three laps")
        finally:
            demo.terminate()
        assert json.loads(demo.communicate()[0])["totals"]["pulses"]
    assert demo.returncode == 0


@pytest.mark.parametrize("at_s", [0.0, 7.99, 86_400.5])
def test_ground_displacement_matches_the_reported_speed(at_s):
    drive = LoopingDrive(5.0)
    displacement_m = np.diff(drive.to_field_frame([at_s, at_s + 0.02], 0, 0)[0])[0] % 5
    assert displacement_m / 0.02 == pytest.approx(drive.get_speed_mps(at_s + 0.01), rel=0.01)
