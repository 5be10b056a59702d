"""Train the demo's agent with PPO and export it to ONNX. Needs torch and onnx.

    python scripts/train_lava_agent.py

Episodes are sampled from a table of the task's dynamics, which is far quicker than stepping
MiniGrid. The network sees only the agent's 7x7 view, and learns only from sampled rewards.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from benchmarks.exact import minigrid_task

OUT = Path(__file__).parents[1] / "causaltraj" / "agents" / "lava-crossing.onnx"
CELL_KINDS = np.array([1, 2, 8, 9], np.uint8)  # empty, wall, goal, lava
ENVS, STEPS, UPDATES, EPOCHS, MINIBATCHES = 256, 32, 500, 3, 4
DISCOUNT, TRACE_DECAY, CLIP, ENTROPY = 0.98, 0.95, 0.2, 0.002
SEED = 0


def network(outputs):
    width = 49 * len(CELL_KINDS)
    return nn.Sequential(
        nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Episodes:
    """Many episodes at once, stepped by table look-up."""

    def __init__(self, task, rng):
        self.task, self.rng = task, rng
        self.following = np.full(task.rewards.size, -1)
        links = task.moves.tocoo()
        self.following[links.row] = links.col
        self.state, self.time = self.starts(), np.zeros(ENVS, int)

    def starts(self):
        return self.rng.choice(len(self.task.start), ENVS, p=self.task.start)

    def step(self, action):
        reward = self.task.rewards[self.state, action] * self.task.reward_scale[self.time]
        following = self.following[self.state * self.task.rewards.shape[1] + action]
        done = (following < 0) | (self.time + 1 == len(self.task.reward_scale))
        self.state = np.where(done, self.starts(), following)
        self.time = np.where(done, 0, self.time + 1)
        return torch.tensor(reward, dtype=torch.float32), torch.tensor(done)


@torch.no_grad()
def gather(episodes, views, actor, critic):
    log_chances, values = actor(views).log_softmax(1), critic(views)[:, 0]
    trail = []
    for _ in range(STEPS):
        state = torch.tensor(episodes.state)
        action = torch.multinomial(log_chances[state].exp(), 1)[:, 0]
        trail.append((state, action, *episodes.step(action.numpy())))
    advantage, later, batch = 0.0, values[episodes.state], []
    for state, action, reward, done in reversed(trail):
        carry = DISCOUNT * ~done
        advantage = reward + carry * later - values[state] + carry * TRACE_DECAY * advantage
        later = values[state]
        batch.append((state, action, log_chances[state, action], advantage, advantage + later))
    return [torch.cat(column) for column in zip(*batch, strict=True)]


def loss(actor, critic, view, action, old_log_chance, advantage, target):
    choice = torch.distributions.Categorical(logits=actor(view))
    ratio = (choice.log_prob(action) - old_log_chance).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    error = (critic(view)[:, 0] - target) ** 2
    return (0.5 * error - gain - ENTROPY * choice.entropy()).mean()


def export(actor):
    constants = {"zero": np.array([0]), "kinds": CELL_KINDS.astype(np.float32)}
    nodes = [
        helper.make_node("Cast", ["image"], ["cells"], to=TensorProto.FLOAT),
        helper.make_node("Gather", ["cells", "zero"], ["kind"], axis=3),
        helper.make_node("Equal", ["kind", "kinds"], ["is_kind"]),
        helper.make_node("Cast", ["is_kind"], ["one_hot"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["one_hot"], ["x0"]),
    ]
    for index, layer in enumerate(actor):
        inputs, output = [f"x{index}"], "logits" if layer is actor[-1] else f"x{index + 1}"
        if isinstance(layer, nn.Linear):
            weights = {f"{name}{index}": p.detach().numpy() for name, p in layer.named_parameters()}
            constants |= weights
            nodes.append(helper.make_node("Gemm", [*inputs, *weights], [output], transB=1))
        else:
            nodes.append(helper.make_node("Tanh", inputs, [output]))
    graph = helper.make_graph(
        nodes,
        "lava-crossing",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", 7, 7, 3])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 7])],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    opset = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opset, ir_version=8), OUT)


def main():
    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    task = minigrid_task("MiniGrid-LavaCrossingS9N1-v0", range(5000), lambda *_: "")
    kinds = np.array([observation["image"][..., :1] for observation in task.observations])
    views = torch.tensor(kinds == CELL_KINDS, dtype=torch.float32).flatten(1)
    actor, critic = network(7), network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    episodes = Episodes(task, np.random.default_rng(SEED))
    for update in range(1, UPDATES + 1):
        state, *batch = gather(episodes, views, actor, critic)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(state)).chunk(MINIBATCHES):
                optimizer.zero_grad()
                loss(actor, critic, views[state[rows]], *(c[rows] for c in batch)).backward()
                optimizer.step()
        if update % 50 == 0:
            policy = actor(views).softmax(1).detach().double().numpy()
            print(f"update {update}: exact mean return {task.value(policy):.3f}", flush=True)
    export(actor)


if __name__ == "__main__":
    main()
