"""The model file format and ONNX Runtime sessions."""
