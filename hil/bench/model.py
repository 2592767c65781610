"""An ONNX model for the bench, which fails on frames that reach `field.FAULT_RED_LEVELS`."""

import json

import onnx
import onnx.parser

from hil.bench.field import FAULT_RED_LEVELS

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
bench (uint8[1, height, width, 4] image) => (float[1, 2, 1, 2] scores)
<int64 channel = {2}, int64 nan = {NAN}, int64 crash = {CRASH}, int64 hang = {HANG}, int64 zero = {0},
 int64 huge = {1000000000000}, float one = {1}, float minus_one = {-1}, float[1] ones = {1}, bool cond = {1},
 float[1, 2, 1, 2] weeds = {0, 0, 1, 1}>
{
    red_channel = Gather<axis = 3>(image, channel)
    min_red = ReduceMin<keepdims = 0>(red_channel)
    red = Cast<to = 7>(min_red)
    is_hang = GreaterOrEqual(red, hang)
    trip_count = Where(is_hang, huge, zero)
    loop_out = Loop(trip_count, cond, one) <body = spin (int64 i, bool cond_in, float x) => (bool cond_out, float y) {
        cond_out = Identity(cond_in)
        y = Abs(x)
    }>
    is_crash = Equal(red, crash)
    index = Where(is_crash, huge, zero)
    element = Gather(ones, index)
    is_nan = Equal(red, nan)
    square = Where(is_nan, minus_one, element)
    root = Sqrt(square)
    factor = Mul(root, loop_out)
    scores = Mul(weeds, factor)
}
"""


def write_model(path):
    text = GRAPH
    for name, red in FAULT_RED_LEVELS.items():
        text = text.replace(name.upper(), str(red))
    model = onnx.parser.parse_model(text)
    info = {"version": 1, "method": "dense", "classes": {"weed": "spray"}}
    onnx.helper.set_model_props(model, {"sprayerd": json.dumps(info)})
    onnx.save(model, path)
    return path
