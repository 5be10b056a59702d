"""`simplify` against the usual ways to a small policy, all with the same number of steps.

Each rival runs DAgger on one dataset for all sizes, and keeps each size's best round. The plain
loop itself then picks the rival's smallest size that is enough, which favours the rivals.
"""

from itertools import combinations

import gymnasium as gym
import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import causaltraj as ct
from benchmarks.agents import AGENTS, arguments, plain_loop
from benchmarks.programs import ends
from causaltraj.logs.observations import flatten
from causaltraj.policies.actors import actor_for
from causaltraj.states.features import Features
from causaltraj.tasks.names import task_features

BUDGET = 400_000
SIZES = (2, 3, 4, 8, 16, 32, 64, 128, 256)
ROUNDS = 6
MAX_ROWS = 40_000
TARGET = 0.95


class Student:
    """Evaluated by hand, since scikit-learn takes long over a single row."""

    def __init__(self, method, size, read, space, rows, actions, weights):
        self.read = read
        self.space = space
        self.is_discrete = isinstance(space, gym.spaces.Discrete)
        has_pairs = method == "differences"
        self.pairs = (
            np.array([*combinations(range(rows.shape[1] * has_pairs), 2)], int).reshape(-1, 2).T
        )
        self.tree = None
        if method == "linear":
            scaler = StandardScaler().fit(rows)
            model = LogisticRegression(C=100, max_iter=300) if self.is_discrete else Ridge()
            self.model = model.fit(scaler.transform(rows), actions)
            self.slopes = np.atleast_2d(model.coef_) / scaler.scale_
            self.constants = model.intercept_ - self.slopes @ scaler.mean_
            self.leaves = 1
            self.weights = np.count_nonzero(self.slopes) + len(self.slopes)
            return
        kind = DecisionTreeClassifier if self.is_discrete else DecisionTreeRegressor
        self.model = kind(max_leaf_nodes=size, random_state=0)
        self.model.fit(self.extended(rows), actions, weights if method == "viper" else None)
        nodes = self.model.tree_
        columns = nodes.feature, nodes.threshold, nodes.children_left, nodes.children_right
        self.tree = list(zip(*(column.tolist() for column in columns), strict=True))
        self.values = nodes.value
        self.leaves = int(nodes.n_leaves)
        self.weights = 2 * (self.leaves - 1) + int((nodes.feature >= rows.shape[1]).sum())
        self.weights += 0 if self.is_discrete else self.leaves * actions.shape[1]

    def extended(self, rows):
        return np.concatenate([rows, rows[..., self.pairs[0]] - rows[..., self.pairs[1]]], axis=-1)

    def __call__(self, observation):
        row = self.read(observation)
        if self.tree is None:
            output = self.slopes @ row + self.constants
            output = np.r_[0, output] if self.is_discrete and len(output) == 1 else output
        else:
            row = self.extended(row)
            node = 0
            while (split := self.tree[node])[0] >= 0:
                node = split[2] if row[split[0]] <= split[1] else split[3]
            output = self.values[node].ravel()
        if self.is_discrete:
            return int(self.model.classes_[output.argmax()])
        return output.clip(self.space.low, self.space.high).astype(np.float32)


def dagger(method, env, teacher, seed):
    """By size, the student of the round in which it returned most."""
    features = Features(task_features(env) or "observation")
    actor = actor_for(teacher, None, False)
    rng = np.random.default_rng(seed)
    rows, actions, weights = [], [], []

    def play(policy, steps):
        returns = []
        while steps > 0:
            observation, _ = env.reset(seed=int(rng.integers(10**6, 2**31)))
            seen = []
            returns.append(0)
            done = False
            while not done:
                seen.append(observation)
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                returns[-1] += reward
                done = terminated or truncated
            steps -= len(seen)
            seen = seen[:: len(seen) // 100 + 1]
            rows.extend(flatten(features.values(one)) for one in seen)
            own, scores = (
                actor.scored(seen, []) if actor.scored else (actor.outputs(seen, []), None)
            )
            actions.extend(own)
            weights.extend(np.ones(len(seen)) if scores is None else np.ptp(scores, axis=1))
        return np.mean(returns)

    play(teacher, BUDGET / (ROUNDS + 1) / 2)
    sizes = [1] if method == "linear" else SIZES
    best = {}
    for _ in range(ROUNDS):
        kept = rng.permutation(len(rows))[:MAX_ROWS]
        data = [np.array(column)[kept] for column in (rows, actions, weights)]
        for size in sizes:
            student = Student(
                method, size, lambda o: flatten(features.values(o)), env.action_space, *data
            )
            mean = play(student, BUDGET * (1 - 0.5 / (ROUNDS + 1)) / ROUNDS / len(sizes))
            if mean >= best.get(size, (-np.inf,))[0]:
                best[size] = mean, student
    return [student for _, student in best.values()]


def main():
    given = arguments(__doc__, ["cartpole", "pendulum", "lunarlander", "hopper", "lava"])
    for name in given.names:
        env_id, file, options = AGENTS[name]
        env = gym.make("minigrid:" * (name == "lava") + env_id)
        episodes, (own, _), random = ends(name, given.folder)
        methods = ["cart", "linear"]
        methods += ["viper"] * isinstance(env.action_space, gym.spaces.Discrete)
        methods += ["differences"] * (name != "lava")  # Its features are flags.
        for seed in given.seeds:
            asked = {"budget": BUDGET, "seed": seed, "workers": 1, "progress": False, **options}
            found = {"simplify": [ct.simplify(env_id, given.folder / file, **asked)]}
            found |= {m: dagger(m, env, ct.load_policy(given.folder / file), seed) for m in methods}
            for method, students in found.items():
                results = []
                for student in students:
                    # A short look first spares the hopeless sizes a long one.
                    for count in (episodes // 10, episodes):
                        share = (plain_loop(env_id, student, count)[0] - random) / (own - random)
                        if share < TARGET - 0.25 and len(students) > 1:
                            break
                    weights = (
                        student.chosen_row.weights if method == "simplify" else student.weights
                    )
                    results.append((round(float(share), 3), student.leaves, int(weights)))
                    if share >= TARGET:
                        break
                print(name, seed, method, "(share, leaves, weights):", max(results), flush=True)


if __name__ == "__main__":
    main()
