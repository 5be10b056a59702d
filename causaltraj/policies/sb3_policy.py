"""Stable-Baselines3 and sb3-contrib models."""

import inspect
import io
import threading
import zipfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError, import_extra, warn
from causaltraj.core.moments import LazyList, Observations
from causaltraj.core.specs import file_hash, name_of
from causaltraj.core.types import Array
from causaltraj.policies import old_gym
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import (
    BATCH_SIZE,
    Actor,
    Context,
    Network,
    cumulative_probabilities,
    padded,
)
from causaltraj.policies.masks import env_mask
from causaltraj.policies.vec_normalize import frozen_normalizer, own_statistics, statistics_beside
from causaltraj.policies.zoo_settings import settings_beside

# torch samples from one generator per process, which is borrowed and put back under this lock.
_sampling = threading.Lock()


def is_sb3_model(thing: Any) -> bool:
    return any(kind.__name__ == "BaseAlgorithm" for kind in type(thing).__mro__)


class Sb3Policy(Network):
    """A snapshot of the model's weights and statistics: later training does not change it."""

    def __init__(self, model: Any, stochastic: bool, seed: int, vec_normalize: Any) -> None:
        super().__init__(name_of(model), file_hash(model), stochastic, seed)
        if isinstance(model, Path):
            self._archive = model.read_bytes()
        else:
            model.save(buffer := io.BytesIO())
            self._archive = buffer.getvalue()
            vec_normalize = vec_normalize or model.get_vec_normalize_env()
        self._space = self._loaded[0].observation_space
        is_possible = self._loaded[1].get("_last_original_obs", "unknown") is not None
        self.zoo = zoo = settings_beside(model) if isinstance(model, Path) else None
        if zoo and zoo.has_normalizer is not None:
            is_possible = zoo.has_normalizer or _shows_vec_normalize(self._loaded[1])
        self.has_shared_statistics = False  # found beside it, under a name that is not its own
        if vec_normalize is None and isinstance(model, Path) and is_possible:
            vec_normalize = statistics_beside(model)
            self.has_shared_statistics = vec_normalize not in (None, *own_statistics(model))
            if vec_normalize is not None:
                warn(
                    f"Using the VecNormalize statistics in {vec_normalize}, which lie beside "
                    f"{self.name}. To use others, pass --vec-normalize, or for a baseline "
                    "--baseline-vec-normalize."
                )
        if vec_normalize is None and zoo and zoo.scales_observations:
            raise InputError(
                f"{zoo.path} says that {self.name} was trained under VecNormalize, and no "
                "statistics lie beside it. Name them with --vec-normalize, or for a baseline "
                "--baseline-vec-normalize."
            )
        self._normalizer = None if vec_normalize is None else frozen_normalizer(vec_normalize)
        self.normalizes = self._normalizer is not None
        scales_only_rewards = bool(zoo and zoo.has_normalizer and not zoo.scales_observations)
        self.may_lack_statistics = is_possible and not (self.normalizes or scales_only_rewards)
        self.scales_observations = bool(self._normalizer and self._normalizer.statistics)
        self.read_from += [name_of(vec_normalize)] * bool(self.sha256 and file_hash(vec_normalize))
        self.normalizer_sha256 = file_hash(vec_normalize)
        self.has_memory = hasattr(self._loaded[0], "lstm_actor")
        self.needs_mask = "action_masks" in inspect.signature(self._loaded[0].predict).parameters

    @cached_property
    def _frame_widths(self) -> dict[Any, int]:
        """A stack's padding must stay zero if the frames were normalized before stacking."""
        return self._normalizer.frame_widths(self._space) if self._normalizer else {}

    @property
    def observation_space(self) -> Any:
        return self._space

    @property
    def last_training_episodes(self) -> list[tuple[float, int]]:
        """Their returns and lengths, if a Monitor recorded them."""
        return [(e["r"], e["l"]) for e in self._loaded[1].get("ep_info_buffer") or ()]

    @property
    def lacks_statistics(self) -> bool:
        return self.may_lack_statistics and _shows_vec_normalize(self._loaded[1])

    def statistics(self, observation: Any) -> dict[tuple[str, ...], Array]:
        """By keys, the means and standard deviations of training."""
        own = self._normalizer.statistics if self._normalizer else {}
        by_keys = {(key,): m for key, m in own.items()} if isinstance(own, dict) else {(): own}
        return {keys: np.array([m.mean, np.sqrt(m.var)]) for keys, m in by_keys.items()}

    def doubts(self, space: ActionSpace | None) -> list[str]:
        if not self.lacks_statistics:
            return []
        return [
            f"{self.name} was trained under VecNormalize, and runs here without its statistics. "
            "Unless that normalized only the rewards, this is another agent than yours. Pass the "
            "file that VecNormalize.save wrote (--vec-normalize)."
        ]

    @cached_property
    def _loaded(self) -> tuple[Any, dict[str, Any]]:
        """The policy network and the saved attributes. Any algorithm's archive holds both."""
        if not zipfile.is_zipfile(io.BytesIO(self._archive)):
            raise InputError(f"{self.name} is not a zip file. Save the model with model.save().")
        saving = import_extra("stable_baselines3.common.save_util", "sb3")
        torch = import_extra("torch", "sb3")
        if "data" not in zipfile.ZipFile(io.BytesIO(self._archive)).namelist():
            raise InputError(f"{self.name} is not a Stable-Baselines3 model: it has no 'data'.")
        try:
            objects = old_gym.replacements(zipfile.ZipFile(io.BytesIO(self._archive)).read("data"))
            data, weights, _ = saving.load_from_zip_file(
                io.BytesIO(self._archive), custom_objects=objects, device="cpu"
            )
            with _sampling, torch.random.fork_rng(devices=[]):
                network = _new_network(data)
            missing, unknown = network.load_state_dict(_renamed(weights, network), strict=False)
            # Before SB3 1.7, a shared extractor was saved under one of its three names.
            is_shared = getattr(network, "share_features_extractor", False)
            aliases = ("pi_features_extractor.", "vf_features_extractor.") * is_shared
            if wrong := [name for name in missing if not name.startswith(aliases)] + unknown:
                raise ValueError(f"its weights do not fit its policy at {wrong[0]}")
        except Exception as error:
            raise InputError(
                f"Cannot load the Stable-Baselines3 model {self.name} ({error!r}). Load it "
                "yourself, with any custom_objects that it needs, and save it again."
            ) from error
        return network.eval(), data

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_loaded"}

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        network, data = self._loaded
        own = ActionSpace.of(network.action_space)
        if space is not None and (own.kind, own.shape, own.high) != (
            space.kind,
            space.shape,
            space.high,
        ):
            raise InputError(f"{self.name} acts in {own}, but the environment takes {space}.")
        recurrent = hasattr(network, "lstm_actor")
        if (
            self.needs_mask or self._frame_widths
        ):  # The action depends on more than the observation.
            if stochastic and own.is_discrete and not self._frame_widths:
                return Actor(self._probabilities, batched=True, sampled=True)
            return Actor(self._sampled_actions if stochastic else self._top_actions, batched=True)
        if own.is_discrete and not recurrent:
            outputs = self._probabilities if stochastic else self._top_actions
            has_scores = hasattr(network, "get_distribution") or hasattr(network, "q_net")
            scored = (
                (lambda *batch: (outputs(*batch), self._scores(batch[0]))) if has_scores else None
            )
            return Actor(outputs, pure=True, batched=True, sampled=stochastic, scored=scored)
        if not stochastic:
            return Actor(self._top_actions, pure=not recurrent, batched=True)
        if data.get("use_sde"):
            raise InputError(f"{self.name} explores with gSDE. Leave out stochastic.")
        return Actor(self._sampled_actions, batched=True)

    def _batch(self, observations: Sequence[Any]) -> Any:
        batch: Any
        if hasattr(self._space, "spaces"):
            missing = [name for name in self._space if name not in _keys(observations[0])]
            if missing:
                raise InputError(f"{self.name} needs the observation key {missing[0]!r}.")
            batch = {
                name: np.array(Observations.of(observations).part(name)) for name in self._space
            }
            shapes = [(batch[name].shape[1:], part.shape) for name, part in self._space.items()]
        else:
            batch = np.array(observations)
            if batch.shape[1:] == (*self._space.shape, 1):  # Gymnasium's stack of grey frames
                batch = batch[..., 0]
            shapes = [(batch.shape[1:], self._space.shape)]
        for given, wanted in shapes:
            if sorted(given) != sorted(wanted):  # SB3 moves an image's channels itself.
                raise InputError(
                    f"{self.name} takes observations of shape {wanted}, but the environment's "
                    f"have the shape {given}. Use the wrappers that it was trained with."
                )
        return batch if self._normalizer is None else self._normalizer(batch)

    def _predict(
        self,
        observations: Sequence[Any],
        memories: Sequence[dict[str, Any]],
        deterministic: bool,
        masks: Mapping[str, Any],
    ) -> Array:
        network = self._loaded[0]
        state = None
        if hasattr(network, "lstm_actor"):
            blank = np.zeros((2, *network.lstm_hidden_state_shape), np.float32)
            state = tuple(np.concatenate([m.get("lstm", blank) for m in memories], axis=2))
        batch = self._batch(observations)
        for index, memory in enumerate(memories if self._frame_widths else ()):
            memory["steps"] = memory.get("steps", 0) + 1
            for key, width in self._frame_widths.items():
                (batch if key is None else batch[key])[index, ..., : -memory["steps"] * width] = 0
        actions, state = network.predict(batch, state, None, deterministic, **masks)
        if state is not None:
            for index, memory in enumerate(memories):
                memory["lstm"] = np.array(state)[:, :, index : index + 1]
        return np.asarray(actions)

    def _top_actions(self, observations: Sequence[Any], contexts: Sequence[Context]) -> Array:
        spare: list[Any] = [{}] * (BATCH_SIZE - len(contexts))
        memories = LazyList(
            len(contexts) + len(spare), lambda: [c.memory for c in contexts] + spare
        )
        masks = self._masks(contexts, BATCH_SIZE)
        return self._predict(padded(observations), memories, True, masks)[: len(observations)]

    def _masks(self, contexts: Sequence[Context], rows: int = 1) -> dict[str, Array]:
        """The keyword that a maskable policy takes, from where it came in training if possible."""
        if not self.needs_mask:
            return {}
        found = {id(context): env_mask(context.env) for context in set(contexts)}
        masks = [
            c.info.get("action_mask") if found[id(c)] is None else found[id(c)] for c in contexts
        ]
        if any(mask is None for mask in masks):
            raise InputError(
                f"{self.name} was trained with action masks, and finds none. Give the environment "
                "an action_masks() method (the wrapper ActionMasker), or an info['action_mask']. "
                "If you call a policy yourself, pass info= or env=."
            )
        return {"action_masks": np.array(masks + masks[:1] * (rows - len(masks)), bool)}

    def _probabilities(self, observations: Sequence[Any], contexts: Any) -> Array:
        network, data = self._loaded
        batch = self._batch(padded(observations))
        if hasattr(network, "get_distribution"):
            with import_extra("torch", "sb3").no_grad():
                choice = network.get_distribution(
                    network.obs_to_tensor(batch)[0], **self._masks(contexts, BATCH_SIZE)
                )
            chances = choice.distribution.probs.numpy()
        elif "exploration_rate" not in data:
            raise InputError(f"{self.name} has no way to sample actions. Leave out stochastic.")
        else:  # Q-learning samples as it did at the end of training: epsilon-greedily.
            n_actions = network.action_space.n
            epsilon = data["exploration_rate"]
            greedy = np.eye(n_actions)[network.predict(batch, deterministic=True)[0]]
            chances = (1 - epsilon) * greedy + epsilon / n_actions
        return cumulative_probabilities(chances[: len(observations)])

    def _scores(self, observations: Sequence[Any]) -> Array:
        network = self._loaded[0]
        with import_extra("torch", "sb3").no_grad():
            batch = network.obs_to_tensor(self._batch(padded(observations)))[0]
            if hasattr(network, "q_net"):
                return network.q_net(batch).numpy()[: len(observations)]
            return network.get_distribution(batch).distribution.logits.numpy()[: len(observations)]

    def _sampled_actions(self, observations: Sequence[Any], contexts: Sequence[Context]) -> Any:
        torch = import_extra("torch", "sb3")
        actions = []
        with _sampling, torch.random.fork_rng(devices=[]):
            for observation, context in zip(observations, contexts, strict=True):
                torch.default_generator.manual_seed(int(context.rng.integers(2**63)))
                masks = self._masks([context])
                actions.append(self._predict([observation], [context.memory], False, masks)[0])
        return np.array(actions)


def _new_network(data: Mapping[str, Any]) -> Any:
    kind = data["policy_class"]
    spaces = (data["observation_space"], data["action_space"])
    options = data["policy_kwargs"] | ({"use_sde": True} if data.get("use_sde") else {})
    for removed in ("device", "sde_net_arch"):
        options.pop(removed, None)
    if "lr_schedule" in inspect.signature(kind).parameters:  # ARS has no optimizer.
        options["lr_schedule"] = lambda _: 0.0
    return kind(*spaces, **options)


def _renamed(weights: Mapping[str, Any], network: Any) -> dict[str, Any]:
    """Before sb3-contrib 1.7, a linear ARS policy's one layer stood in no Sequential."""
    own = network.state_dict()
    return {
        name if name in own else name.replace("action_net.", "action_net.0."): values
        for name, values in weights["policy"].items()
    }


def _shows_vec_normalize(data: Mapping[str, Any]) -> bool:
    """On-policy algorithms keep an original observation only under it. The others always do."""
    if data.get("_last_original_obs") is None:
        return False
    if "buffer_size" not in data:
        return True
    last = data["_last_obs"]
    space = data["observation_space"]
    return hasattr(space, "low") and bool(
        np.any((last < space.low - 0.01) | (last > space.high + 0.01))
    )


def _keys(observation: Any) -> Any:
    return observation if isinstance(observation, dict) else ()
