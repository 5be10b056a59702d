"""Type aliases."""

from os import PathLike
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
AnyPath = str | PathLike[str]
