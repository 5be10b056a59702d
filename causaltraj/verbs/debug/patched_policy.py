"""A policy with its confirmed faults mended."""

from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.core.types import AnyPath
from causaltraj.deploy.from_tables import table_reader
from causaltraj.deploy.mixed_policy import recorded_reader
from causaltraj.deploy.patched import Patched
from causaltraj.logs.settings import POLICY_PREFIX
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.verbs.debug.faults import Faults


class PatchedPolicy(Patched):
    """A policy with the edits that `debug` confirmed.

    After a call, `followed` says whether the policy chose. With an action mask, pass `info=` too.

    Args:
        policy: The policy that was debugged, as `load_policy` takes it.
        faults: `Faults`, or their file. The patches are the rows that are `confirmed`, with
            their actions and amounts as the table has them, so your changes there take effect.
        trade_offs: Also apply the edits that raise the return but make failures more common.
        reference: The reference policy, if a patch takes its action.
        features: The features, if those were your own code, or a table's that the observation
            does not hold in their order or by their names.
        abstraction: The abstraction, if that was your own code, or if a table's states are not the
            observations.
        env: The environment, if the features or the abstraction read it.
        seed: The seed of the policies' sampling.
    """

    def __init__(
        self,
        policy: Any,
        faults: Faults | AnyPath,
        *,
        trade_offs: bool = False,
        reference: Any = None,
        features: Any = None,
        abstraction: AbstractionLike | None = None,
        env: Any = None,
        seed: int = 0,
    ) -> None:
        faults = Faults.load(faults)
        code = faults._code
        patches = faults.patches(trade_offs)
        reference = code.get("reference") if reference is None else reference
        if patches.need_reference and reference is None:
            raise InputError("A patch takes the reference policy's action. Pass it as reference=.")
        origin = faults.provenance
        given = features or code.get("features"), abstraction or code.get("abstraction")
        if (names := faults.search.table_features) is None:
            reader = recorded_reader(origin, faults.search.source, *given)
        else:
            reader = table_reader(patches, names, origin, *given)
        default = POLICY_PREFIX + reference if isinstance(reference, str) else reference
        super().__init__(policy, patches, origin, reader, default, env, seed)

    def __repr__(self) -> str:
        return f"PatchedPolicy({len(self._patches.patches):,} patches)"
