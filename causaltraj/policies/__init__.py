"""Functions, ONNX and Stable-Baselines3 models, and how each is asked for actions."""
