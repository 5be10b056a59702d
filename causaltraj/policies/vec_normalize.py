"""VecNormalize's statistics: finding their file, reading it, and scaling observations."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.files import existing_file
from causaltraj.policies import old_gym
from causaltraj.policies.zoo_settings import run_folder


def own_statistics(archive: Path) -> list[Path]:
    """The places that are named after the archive, and so are for no other."""
    checkpoint = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", archive.stem)
    own = [archive.with_name(f"{checkpoint}.pkl")] * (checkpoint != archive.stem)
    own.append(archive.with_name(f"{archive.stem}_vecnormalize.pkl"))
    return [*own, archive.parent / archive.stem / "vecnormalize.pkl"]


def statistics_beside(archive: Path) -> Path | None:
    """Where a checkpoint callback, the RL Zoo or Hugging Face would have put them."""
    folder = archive.parent
    own = own_statistics(archive)
    shared = [folder / "vec_normalize.pkl", folder / "vecnormalize.pkl"]
    if run := run_folder(archive):
        shared.append(run / "vecnormalize.pkl")
    return next((path for path in (*own, *shared) if path.is_file()), None)


@dataclass(frozen=True)
class Normalizer:
    """VecNormalize's observation scaling, with statistics that no longer move."""

    statistics: Any
    clip: float
    epsilon: float

    def __call__(self, batch: Any) -> Any:
        if isinstance(self.statistics, dict):
            return batch | {key: self._scale(batch[key], s) for key, s in self.statistics.items()}
        return batch if self.statistics is None else self._scale(batch, self.statistics)

    def frame_widths(self, space: Any) -> dict[Any, int]:
        """By key, or None for an array: the width of a frame that was scaled before stacking."""
        by_key = self.statistics if isinstance(self.statistics, dict) else {None: self.statistics}
        return {
            key: moments.mean.shape[-1]
            for key, moments in by_key.items()
            if moments is not None
            and moments.mean.size != np.prod((space if key is None else space[key]).shape)
        }

    def _scale(self, values: Any, moments: Any) -> Any:
        count = max(1, values[0].size // moments.mean.size)  # of stacked frames
        mean, variance = (
            np.tile(m, count) if count > 1 else m for m in (moments.mean, moments.var)
        )
        if values.shape[1:] != mean.shape:
            raise InputError(
                f"The VecNormalize statistics are of the shape {moments.mean.shape}, but "
                f"observations have {values.shape[1:]}. Use the file that was saved with this "
                "model."
            )
        scaled = (values - mean) / np.sqrt(variance + self.epsilon)
        return scaled.clip(-self.clip, self.clip).astype(np.float32)


def frozen_normalizer(source: Any) -> Normalizer:
    if isinstance(source, str | Path):
        content = existing_file(source).read_bytes()
        try:
            source = old_gym.loads(content)
        except Exception as error:
            raise InputError(f"The statistics in {source} cannot be read ({error!r}).") from error
    if not all(hasattr(source, name) for name in ("norm_obs", "clip_obs", "epsilon")):
        raise InputError("vec_normalize must be a VecNormalize, or a file that one saved.")
    # The wrapper itself cannot be pickled twice, so keep only what normalizing takes.
    statistics = copy.deepcopy(source.obs_rms) if source.norm_obs else None
    return Normalizer(statistics, source.clip_obs, source.epsilon)
