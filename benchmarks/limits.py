"""`stress` against limits in closed form, a fixed grid, and plain loops on published robots."""

import time
from collections import deque

import gymnasium as gym
import numpy as np
import pandas as pd
from scipy import optimize, special

import causaltraj as ct
from benchmarks.parts import run_parts
from causaltraj.policies.actors import actor_for
from causaltraj.stats.dose_response import crossing

LENGTH, MEMORY, BOUND, LOSS = 20, 0.9, 6, 0.05
UNIT = 30  # of the input that matters, so that no size comes out right by chance
ALLOWED = LOSS * (1 + BOUND**2 / 3)  # the mean square error at which the tracker breaks


class Tracker(gym.Env):
    """The action should copy input 1, which wanders with a spread of 1. The others mean nothing.

    An error costs its square. With a `fuse`, it costs nothing, but one beyond that ends it.
    """

    steps = 0

    def __init__(self, inputs=3, fuse=None, offset=0.0):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (inputs,), np.float64)
        self.action_space = gym.spaces.Box(-BOUND, BOUND, (1,), np.float64)
        self.fuse = fuse
        self.offset = offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.state = self.np_random.normal(size=self.observation_space.shape)
        return UNIT * self.state, {}

    def step(self, action):
        Tracker.steps += 1
        self.time += 1
        error = action[0] + self.offset - self.state[1]
        has_blown = self.fuse is not None and abs(error) > self.fuse
        reward = -(error**2) if self.fuse is None else float(self.time == LENGTH and not has_blown)
        fresh = self.np_random.normal(size=self.state.shape)
        self.state = MEMORY * self.state + np.sqrt(1 - MEMORY**2) * fresh
        return UNIT * self.state, reward, bool(has_blown), self.time == LENGTH, {}


def copy(observation):
    return observation[1:2] / UNIT


def true_limits(fuse=None):
    """By kind and direction, on input 1. With a fuse they are for a loss of 0.2."""
    if fuse is not None:
        noise = fuse / special.ndtri((1 + 0.8 ** (1 / LENGTH)) / 2)
        bias = {("bias", "down"): -UNIT * fuse, ("bias", "up"): UNIT * fuse}
        return {("noise", ""): UNIT * noise, **bias}
    steps = np.arange(LENGTH)

    def late(lag):
        return np.mean(2 * (1 - MEMORY ** np.minimum(lag, steps)))

    def dropped(chance):
        return sum((1 - chance) * chance**lag * late(lag) for lag in range(400))

    size = np.sqrt(ALLOWED)
    return {
        ("noise", ""): UNIT * size,
        ("bias", "down"): -UNIT * size,
        ("bias", "up"): UNIT * size,
        ("gain", "down"): 1 - size,
        ("gain", "up"): 1 + size,
        ("delay", ""): next(lag for lag in steps if late(lag) >= ALLOWED),
        ("dropout", ""): optimize.brentq(lambda chance: dropped(chance) - ALLOWED, 0.1, 0.98),
    }


def stressed(fuse, seed, inputs=3, **options):
    """The table, with the truth and the relative error of the rows that have one."""
    loss = LOSS if fuse is None else 0.2
    limits = ct.stress(
        lambda: Tracker(inputs, fuse), copy, loss=loss, seed=seed, progress=False, **options
    )
    table = limits.to_frame()
    truths = true_limits(fuse)
    table["truth"] = [
        truths.get((row.kind, row.direction)) if row.target == "observation[1]" else None
        for row in table.itertuples()
    ]
    table["truth"] = table["truth"].astype(float)
    neutral = table["kind"] == "gain"
    table["error"] = (table["breaks_at"] - neutral) / (table["truth"] - neutral) - 1
    table["covers"] = (table["ci_low"] <= table["truth"]) & (table["truth"] <= table["ci_high"])
    return table


def closed_form(given):
    for fuse in (None, 0.5):
        table = pd.concat([stressed(fuse, seed) for seed in range(given.runs)])
        known = table.dropna(subset="truth")
        ignored = table[table["target"].isin(["observation[0]", "observation[2]"])]
        print(
            f"fuse {fuse}: {len(known)} limits, {(known['error'].abs() <= 0.2).sum()} within 20%, "
            f"the worst {known['error'].abs().max():.0%} off, {known['covers'].sum()} covered; "
            f"{ignored['breaks_at'].notna().sum()} of {len(ignored)} ignored inputs broke"
        )


def grid(given):
    """Noise on the fused tracker, whose other inputs mean nothing. All our steps count.

    The grid has 18 sizes from 0.01 to 10 sd for each input, the whole and the action, and the same
    fit. It is told the spreads and the undisturbed return for nothing, and checks no limit.
    """
    rng = np.random.default_rng(0)
    truth = true_limits(0.5)["noise", ""] / UNIT
    for inputs in (3, 12):
        Tracker.steps = 0
        runs = range(4 * given.runs)
        tables = (stressed(0.5, seed, inputs, kinds=["noise"]) for seed in runs)
        errors = np.array([table["error"].dropna().item() for table in tables])
        ours = np.sqrt(np.mean(np.log1p(errors) ** 2))
        steps = Tracker.steps / len(runs)
        for episodes in (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384):
            sizes = np.geomspace(0.01, 10, 18).repeat(episodes)
            ends = rng.geometric(2 * special.ndtr(-0.5 / sizes).clip(1e-9), (400, len(sizes)))
            found = [crossing(sizes, (own <= LENGTH) - 0.2, -0.2) for own in ends]
            if np.sqrt(np.mean(np.log(np.divide(found, truth)) ** 2)) <= ours:
                break
        breaking = np.minimum(ends, LENGTH).sum(axis=1).mean()
        theirs = 3 * breaking + (inputs - 1) * len(sizes) * LENGTH
        print(
            f"{inputs} inputs, error {ours:.1%}: {steps:,.0f} steps, and the grid {theirs:,.0f} "
            f"({steps / theirs:.2f})"
        )


class Link:
    """One disturbance by hand, on [lanes, numbers]."""

    def __init__(self, kind, columns, size, is_action):
        self.kind, self.columns, self.size, self.is_action = kind, columns, size, is_action
        self.rng = np.random.default_rng(1)
        self.past = None

    def __call__(self, values):
        values = values.copy()
        part = values[:, self.columns]
        if self.past is None:
            count = int(self.size) if self.kind == "delay" else 1
            self.past = deque([part * (not self.is_action)] * count)
        if self.kind == "delay":
            self.past.append(part.copy())
            part = self.past.popleft()
        elif self.kind == "dropout":
            part = np.where(self.rng.random((len(part), 1)) < self.size, self.past[0], part)
            self.past[0] = part
        elif self.kind == "gain":
            part = part * self.size
        else:
            part = part + self.size * (
                self.rng.normal(size=part.shape) if self.kind == "noise" else 1
            )
        values[:, self.columns] = part
        return values


def plain_round(envs, act, see=lambda x: x, do=lambda x: x, seed=10**6):
    """Each lane's first episode: its return, whether it fell, and all that was seen."""
    observations = envs.reset(seed=seed)[0]
    returns, fell, is_playing = (
        np.zeros(envs.num_envs),
        np.zeros(envs.num_envs),
        np.ones(envs.num_envs, bool),
    )
    seen = []
    while is_playing.any():
        state = observations["state"] if isinstance(observations, dict) else observations
        seen.append(state[is_playing])
        observations, rewards, terminated, truncated, _ = envs.step(do(act(see(state))).clip(-1, 1))
        returns += rewards * is_playing
        fell += terminated & is_playing
        is_playing &= ~(terminated | truncated)
    return returns.mean(), fell.mean(), np.concatenate(seen)


def robot(name, agents):
    """Its id, its policy's file, its simulator and its policy for a plain loop, and its groups."""
    if name == "go1":
        import envpool
        import onnxruntime

        task, file = "Go1JoystickFlatTerrain-v1", agents / "go1-playground.onnx"
        session = onnxruntime.InferenceSession(file)
        envs = envpool.make_gymnasium(task, num_envs=24, seed=10**6)

        def act(rows):
            return np.vstack([session.run(None, {"obs": np.float32([row])})[0] for row in rows])

        ends = {"linear_velocity": 3, "gyro": 6, "gravity": 9, "joint_positions": 21}
        ends |= {"joint_velocities": 33, "last_action": 45, "command": 48}
        return f"envpool:{task}", file, envs, act, ends
    file = agents / "zoo" / "trpo" / "Hopper-v3.zip"
    actor = actor_for(ct.load_policy(file), None, False)
    envs = gym.make_vec("Hopper-v4", 40, vectorization_mode="sync")

    def act(rows):
        return np.array(actor.outputs(list(rows), []))

    return "Hopper-v4", file, envs, act, {"positions": 5, "velocities": 11}


def robots(given):
    """Each limit of a whole target or a group, at a third of its dose and at 1.7 times it."""
    for name in given.robots:
        env, file, envs, act, ends = robot(name, given.agents)
        start = time.perf_counter()
        limits = ct.Limits.load(given.limits) if given.limits else ct.stress(env, file)
        print(f"{name}: {time.perf_counter() - start:.0f} s\n{limits}")
        usual, usually_fell, seen = plain_round(envs, act)
        lead = usual - limits.details.random.mean_return
        groups = {
            n: slice(a, b) for (n, b), a in zip(ends.items(), [0, *ends.values()], strict=False)
        }
        groups |= dict.fromkeys(("observation", "action"), slice(None))
        table = limits.to_frame().dropna(subset="breaks_at")
        for row in table[table["target"].isin(groups)].head(given.rows).itertuples():
            neutral, columns = row.kind == "gain", groups[row.target]
            unit = seen.std(axis=0)[columns] if row.unit == "sd" else 1
            harms = []
            for factor, whole in ((1 / 3, np.floor), (1.7, np.ceil)):
                size = neutral + factor * (row.breaks_at - neutral) * unit
                size = whole(size) if row.kind == "delay" else size
                link = Link(row.kind, columns, size, row.target == "action")
                mean, fell, _ = plain_round(envs, act, **{"do" if link.is_action else "see": link})
                harms.append(max((usual - mean) / lead, fell - usually_fell))
            verdict = "ok" if harms[0] < 0.2 <= harms[1] else "MISSED"
            print(
                f"{row.disturbance}: harm {harms[0]:.2f} and {harms[1]:.2f}, {verdict}", flush=True
            )


if __name__ == "__main__":
    run_parts(
        __doc__,
        [closed_form, grid, robots],
        {
            "--runs": {"type": int, "default": 5},
            "--robots": {"nargs": "+", "default": ["hopper", "go1"]},
            "--limits": {"help": "a file that stress wrote, to check in place of a new run"},
            "--rows": {"type": int, "default": 100, "help": "the most limits to check"},
        },
    )
