"""The predictor, and the ONNX file that it reads without torch."""
