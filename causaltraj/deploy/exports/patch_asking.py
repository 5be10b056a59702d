"""The part of an exported patch that asks the policy, in each way that a policy can be asked."""

ASK = """def ask(policy, observation, info):
    if getattr(policy, "takes_info", False):
        return policy(observation, info=info)
    if getattr(policy, "takes_mask", False):
        return policy(observation, info["action_mask"])
    return (policy if callable(policy) else policy.select_action)(observation)


def between(see, mend, *policies{forget}):
    # The policy, with `see` before it and `mend` after it. No edit is made from here on.
    # A network that causaltraj loaded learns here what it learns inside a verb.
    policies = [p.as_played(ACTIONS, SAMPLES) if hasattr(p, "as_played") else p for p in policies]
{adapt}
    def act(observation, info=None):
{mask}        others = (ask(other, observation, info) for other in policies[1:])
        return mend(observation, info, ask(policies[0], see(observation), info), *others)
{rows}
    owners = [getattr(p, "__self__", p) for p in policies if not getattr(p, "pure", False)]
    resets = [o.reset for o in owners if getattr(o, "reset", None) and not hasattr(o, "unwrapped")]
{forgetting}    act.reset = (lambda: [reset() for reset in resets]) if resets else None
    act.pure = {is_pure}
    act.takes_info = True
    act._policy = policies[0]
    return act"""

OBSERVED_MASK = """        info = {{"action_mask": observation[{key!r}], **(info or {{}})}}
"""

# For a function with `batched = True`
ON_ROWS = """
    def act_on_rows(batch, info=None):
        rows = rows_of(batch)
        masks = (info or {{}}).get("action_mask", {masks})
        infos = [{{}} if masks is None else {{"action_mask": masks[n]}} for n in range(len(rows))]
        own = ask(policies[0], batch_of([see(row{lane}) for n, row in enumerate(rows)]), info)
        others = [
            ask(other, batch, info)
            if getattr(other, "batched", False)
            else [ask(other, *pair) for pair in zip(rows, infos)]
            for other in policies[1:]
        ]
        lanes = enumerate(zip(rows, infos, own.tolist(), *others))
        actions = np.array([mend(*step{lane}) for n, step in lanes])
        return own.new_tensor(actions) if hasattr(own, "new_tensor") else actions

    if getattr(policies[0], "batched", False):
        act = act_on_rows
        act.batched = True
"""
ROWS = """def rows_of(batch):
    if isinstance(batch, dict):
        return [dict(zip(batch, row)) for row in zip(*map(rows_of, batch.values()))]
    return list(zip(*map(rows_of, batch))) if isinstance(batch, tuple) else list(batch)


def batch_of(rows):
    if isinstance(rows[0], dict):
        return {key: batch_of([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(map(batch_of, zip(*rows)))
    return __import__("torch").stack(rows) if hasattr(rows[0], "new_tensor") else np.array(rows)"""

# For an object with `act_batch`
ADAPT = """    policies = [one_at_a_time(p) if hasattr(p, "act_batch") else p for p in policies]
"""
ONE_AT_A_TIME = """def one_at_a_time(policy):
    rngs, memories = [np.random.default_rng(0)], [{}]

    def act(observation):
        return policy.act_batch([observation], rngs=rngs, memories=memories)[0]

    act.reset = memories[0].clear
    return act"""


def asking_source(
    is_batched: bool, has_act_batch: bool, is_masked: bool, mask_key: str | None, has_memory: bool
) -> list[str]:
    """Only what the debugged policies need. `mask_key` is where the observation holds the mask."""
    masks = f"batch[{mask_key!r}]" if mask_key else "None"
    main = ASK.format(
        adapt=ADAPT * has_act_batch,
        mask=OBSERVED_MASK.format(key=mask_key) * bool(mask_key),
        rows=ON_ROWS.format(masks=masks, lane=", lane=n" * has_memory) * is_batched,
        forget=", forget" * has_memory,
        forgetting="    resets.append(forget)\n" * has_memory,
        is_pure="False" if is_masked or has_memory else "not owners",
    )
    return [main, *[ROWS] * is_batched, *[ONE_AT_A_TIME] * has_act_batch]
