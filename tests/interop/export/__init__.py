"""Exported files, run by ONNX Runtime."""
