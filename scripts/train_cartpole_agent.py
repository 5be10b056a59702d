"""Train the CartPole demo's agent with PPO and export it. Needs the sb3 extra and onnx.

python scripts/train_cartpole_agent.py
"""

from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

OUT = Path(__file__).parents[1] / "causaltraj" / "agents" / "cartpole.onnx"
SEED, STEPS = 0, 80_000


def main():
    torch.set_num_threads(1)
    env = make_vec_env("CartPole-v1", n_envs=8, seed=SEED)
    options = {"n_steps": 64, "batch_size": 256, "gamma": 0.98, "gae_lambda": 0.8}
    network = {"net_arch": [32, 32]}
    model = PPO(
        "MlpPolicy", env, lambda left: 2e-3 * left, policy_kwargs=network, seed=SEED, **options
    )
    policy = model.learn(STEPS).policy
    print("mean return", evaluate_policy(model, env, n_eval_episodes=40)[0])
    logits = torch.nn.Sequential(policy.mlp_extractor.policy_net, policy.action_net)
    torch.onnx.export(
        logits,
        (torch.zeros(1, 4),),
        OUT,
        dynamo=False,
        input_names=["obs"],
        output_names=["logits"],
        dynamic_axes={"obs": {0: "batch"}, "logits": {0: "batch"}},
    )


if __name__ == "__main__":
    main()
