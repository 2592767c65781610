import os
import subprocess
import sys


def test_onnxruntime_creates_no_device_identifier(tmp_path):
    # onnxruntime also disables its telemetry when CI environment variables are set, so none is inherited.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path), "ORT_DISABLE_TELEMETRY": "0"}
    code = "import sys, sprayerd.detectors.model.onnx_session; assert 'onnxruntime' in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert list(tmp_path.rglob("*")) == []
