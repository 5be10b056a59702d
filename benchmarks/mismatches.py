"""`debug --trained-in` on planted mismatches, and the prediction of delays. Plain loops judge."""

import time

import gymnasium as gym
import numpy as np

import causaltraj as ct
from benchmarks.parts import run_parts

LANES = 16
# Where the joints' numbers start, and three inputs each that turn, move and have a mean.
ROBOTS = {
    "hopper": {
        "joints": (2, 8),
        "turning": slice(8, 11),
        "moving": slice(5, 7),
        "posed": slice(0, 2),
    },
    "go1": {
        "joints": (9, 21, 33),
        "turning": slice(3, 6),
        "moving": slice(21, 33),
        "posed": slice(6, 9),
    },
    "g1": {
        "joints": (12, 41, 70),
        "turning": slice(3, 6),
        "moving": slice(41, 70),
        "posed": slice(6, 9),
    },
}
CASES = ("none", "order", "sign", "motor", "degrees", "scale", "offset", "swap", "three")


class Miswiring:
    """What stands between the true simulator and the one that the policy meets."""

    def __init__(self, robot, case, n_inputs, n_actions, seed=0):
        places = ROBOTS[robot]
        self.order, self.scale, self.offset = (
            np.arange(n_inputs),
            np.ones(n_inputs),
            np.zeros(n_inputs),
        )
        self.motors, self.signs = np.arange(n_actions), np.ones(n_actions)
        if case in ("order", "three"):
            rng = np.random.default_rng(seed)
            while (self.motors == np.arange(n_actions)).all():
                self.motors = rng.permutation(n_actions)
            for start in places["joints"]:
                self.order[start : start + n_actions] = start + self.motors
        if case == "swap":
            self.order[:6] = 3, 4, 5, 0, 1, 2
        self.scale[places["posed"]] *= -1 if case in ("sign", "three") else 1
        self.scale[places["turning"]] *= 180 / np.pi if case in ("degrees", "three") else 1
        self.scale[places["moving"]] *= 0.05 if case == "scale" else 1
        self.signs[1] = -1 if case == "motor" else 1
        joints = slice(places["joints"][0], places["joints"][0] + n_actions)
        self.offset[joints] = np.resize([0.1, 0.9, -1.8], n_actions) * (case == "offset")

    def seen(self, observation):
        if isinstance(observation, dict):
            return {**observation, "state": self.seen(observation["state"])}
        return observation[..., self.order] * self.scale + self.offset

    def done(self, action):
        return (np.asarray(action) * self.signs)[..., self.motors.argsort()]


class MiswiredPool:
    """EnvPool's lanes behind a miswiring."""

    def __init__(self, pool, wiring):
        self.pool, self.wiring, self.spec = pool, wiring, pool.spec
        self.num_envs, self.single_action_space = LANES, pool.action_space
        self.async_reset = None

    def reset(self):
        observations, infos = self.pool.reset()
        return self.wiring.seen(observations), infos

    def step(self, actions, *lanes):
        observations, *rest = self.pool.step(self.wiring.done(actions), *lanes)
        return self.wiring.seen(observations), *rest


def simulator(robot, case, terrain="Flat", seed=1):
    if robot == "hopper":
        wiring = Miswiring(robot, case, 11, 3)

        def make():
            env = gym.wrappers.TransformObservation(gym.make("Hopper-v4"), wiring.seen, None)
            return gym.wrappers.TransformAction(env, wiring.done, None)

        return make
    import envpool

    pool = envpool.make_gymnasium(
        f"{robot.capitalize()}Joystick{terrain}Terrain-v1", num_envs=LANES, seed=seed
    )
    sizes = pool.observation_space["state"].shape[0], pool.action_space.shape[0]
    return MiswiredPool(pool, Miswiring(robot, case, *sizes))


def plain_return(env, make_policy, delay=0):
    """Of 16 episodes, with a policy of its own for each."""
    policies = [make_policy() for _ in range(LANES)]
    if callable(env):
        env = gym.vector.SyncVectorEnv([env] * LANES)
    observations = (env.reset(seed=10**6) if hasattr(env, "envs") else env.reset())[0]
    returns, is_playing = np.zeros(LANES), np.ones(LANES, bool)
    pending = [np.zeros((LANES, *env.single_action_space.shape))] * delay
    while is_playing.any():
        rows = (
            [{"state": row} for row in observations["state"]]
            if isinstance(observations, dict)
            else observations
        )
        pending.append(np.array([act(row) for act, row in zip(policies, rows, strict=True)]))
        observations, rewards, terminated, truncated, _ = env.step(pending.pop(0))
        returns += rewards * is_playing
        is_playing &= ~(terminated | truncated)
    return returns.mean()


def policy_of(robot, agents):
    return agents / ("zoo/trpo/Hopper-v3.zip" if robot == "hopper" else f"{robot}-playground.onnx")


def trained_in(robot):
    return (
        "Hopper-v4" if robot == "hopper" else f"envpool:{robot.capitalize()}JoystickFlatTerrain-v1"
    )


def planted(given):
    for robot in given.robots:
        policy = ct.load_policy(policy_of(robot, given.agents))
        judged = None
        for case in given.cases:
            start = time.perf_counter()
            env = simulator(robot, case, given.terrain)
            faults = ct.debug(
                env,
                policy,
                trained_in=trained_in(robot),
                budget=given.budget,
                workers=given.workers,
                progress=False,
            )
            seconds = time.perf_counter() - start
            judged = judged or plain_return(
                simulator(robot, "none", given.terrain, 2), lambda p=policy: p
            )
            mended = plain_return(
                simulator(robot, case, given.terrain, 2),
                lambda p=policy, f=faults: ct.PatchedPolicy(p, f),
            )
            print(
                f"{robot}, {case}: {mended:.4g} of {judged:.4g} ({mended / judged:.0%}), "
                f"{seconds:.0f} s"
            )
            print(faults, flush=True)


def latency(given):
    for robot in given.robots:
        policy = ct.load_policy(policy_of(robot, given.agents))
        late = {"disturbances": ["delay:action=3"], "budget": given.budget or 200_000}
        faults = ct.debug(trained_in(robot), policy, workers=given.workers, progress=False, **late)
        clean, broken, mended = (
            plain_return(simulator(robot, "none", seed=2), *own)
            for own in (
                (lambda p=policy: p, 0),
                (lambda p=policy: p, 3),
                (lambda p=policy, f=faults: ct.PatchedPolicy(p, f), 3),
            )
        )
        share = (mended - broken) / (clean - broken)
        print(
            f"{robot}: {clean:.4g}, late {broken:.4g}, mended {mended:.4g} ({share:.0%})\n{faults}",
            flush=True,
        )


if __name__ == "__main__":
    run_parts(
        __doc__,
        [planted, latency],
        {
            "--robots": {"nargs": "+", "default": list(ROBOTS)},
            "--cases": {"nargs": "+", "default": CASES},
            "--terrain": {"default": "Flat"},
            "--budget": {"type": int},
            "--workers": {"type": int},
        },
    )
