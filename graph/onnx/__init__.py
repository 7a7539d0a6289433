"""ONNX import and export. Nothing is imported here, so that `onnx` loads only when it is needed."""
