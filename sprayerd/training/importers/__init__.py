"""Converts other tools' ONNX files to models. Importable without torch."""
