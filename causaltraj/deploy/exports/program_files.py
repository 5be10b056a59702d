"""A program as a file of Python, C or ONNX. All three compute in single precision."""

from causaltraj.core.errors import warn
from causaltraj.deploy.exports.function_source import function_source
from causaltraj.deploy.exports.program_c import c_source
from causaltraj.deploy.exports.program_onnx import onnx_model
from causaltraj.deploy.exports.program_plan import Plan
from causaltraj.deploy.exports.program_python import python_source
from causaltraj.states.stored_program import StoredProgram


def program_file(program: StoredProgram, suffix: str) -> bytes:
    plan = Plan.of(program)
    function = None
    if plan.has_own_features and suffix == ".py" and program._features is not None:
        function = function_source(program._features.function, "features")
    if plan.has_own_features and function is None:
        warn(
            f"The features {program.details.source} are code that this file cannot hold, so it "
            "takes their values in place of the observation."
        )
    if suffix == ".onnx":
        return onnx_model(plan)
    return (c_source(plan) if suffix == ".c" else python_source(plan, function)).encode()
