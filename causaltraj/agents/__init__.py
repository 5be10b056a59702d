"""The demos' agents, which can be named as `causaltraj.agents:lava` and so on."""

from pathlib import Path

lava = Path(__file__).with_name("lava-crossing.onnx")
cartpole = Path(__file__).with_name("cartpole.onnx")
