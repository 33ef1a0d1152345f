"""Writing a trained model as an ONNX file."""
