"""PPO behind a gateway against stock PPO on 64 vectorized CartPoles: cost, learning and memory.

Both sample and learn in this process, with one torch thread. The simulators run in one other process, whose CPU
is not counted. Name `cost`, `sampling`, `learning` or `memory` to run only those.
"""

import contextlib
import gc
import logging
import os
import statistics
import sys
import time

os.environ["OMP_NUM_THREADS"] = "1"

import common
import gymnasium
import psutil

import ray_notebook
from ray_notebook import rl

GOAL = 150


class Mortal(gymnasium.Wrapper):
    """It fails after a few episodes, and is started again over a new connection."""

    lives = 3

    def reset(self, **options):
        if (lives := self.lives - 1) < 0:
            raise SystemExit("of old age")
        self.lives = lives
        return super().reset(**options)


def cartpole():
    return gymnasium.make("CartPole-v1", disable_env_checker=True)


def ppo(seed=0, **training):
    """The settings of RLlib's own CartPole example."""
    from ray.rllib.algorithms.ppo import PPOConfig

    training = {"train_batch_size_per_learner": 4000, "lr": 3e-4, "num_epochs": 6, "vf_loss_coeff": 0.01, **training}
    model = {"fcnet_hiddens": [32], "fcnet_activation": "linear", "vf_share_layers": True}
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=seed)
    return config.training(**training).rl_module(model_config=model)


@contextlib.contextmanager
def stock(config):
    algo = config.copy().env_runners(num_envs_per_env_runner=64).build_algo()
    try:
        yield algo
    finally:
        algo.stop()


@contextlib.contextmanager
def gateway(config, clients, make_env=cartpole):
    name = f"seed-{config.seed}"
    algo = rl.gateway(config, name=name).build_algo()
    try:
        with rl.launch(make_env, clients, name=name, processes=1, seed=1000 * config.seed).wait():
            yield algo
    finally:
        algo.stop()


def steps_per_cpu_second(algos, iterations):
    """Return each one's rate. They take turns at every iteration, so that the machine's changes of speed hit both."""
    steps, cpu_s = [0] * len(algos), [0.0] * len(algos)
    for _ in range(iterations):
        for side, algo in enumerate(algos):
            began = time.process_time()
            steps[side] += algo.train()["env_runners"]["num_env_steps_sampled"]
            cpu_s[side] += time.process_time() - began
    return [count / spent for count, spent in zip(steps, cpu_s, strict=True)]


def compare_cost(what, config, iterations, target=None):
    with stock(config) as theirs, gateway(config, 1000) as ours:
        steps_per_cpu_second([ours, theirs], 2)
        pairs = [steps_per_cpu_second([ours, theirs], iterations) for _ in range(3)]
    common.report(what, *zip(*pairs, strict=True), "steps/CPU-s", at_least=target)


def cost():
    """A pair has enough iterations to include its share of full garbage collections, which are rare and slow."""
    compare_cost("1,000 clients", ppo(), 10, target=0.9)


def sampling():
    compare_cost("  with hardly any learner", ppo(num_epochs=1, minibatch_size=1000), 4)


def steps_to_goal(algo):
    for _ in range(50):
        figures = algo.train()["env_runners"]
        if figures.get("episode_return_mean", 0) >= GOAL:
            return figures["num_env_steps_sampled_lifetime"]
    return float("inf")


def learning():
    ours, theirs = [], []
    for seed in range(3):
        with stock(ppo(seed)) as algo:
            theirs.append(steps_to_goal(algo))
        with gateway(ppo(seed), 64) as algo:
            ours.append(steps_to_goal(algo))
    common.report(f"64 clients to return {GOAL}", ours, theirs, "steps", at_most=1.5)


def memory():
    """Clients come and go, so that connections could leak too."""
    sizes = []
    config = ppo(train_batch_size_per_learner=1000, num_epochs=1, minibatch_size=1000)
    with gateway(config, 1000, lambda: Mortal(cartpole())) as algo:
        for iteration in range(1, 201):
            algo.train()
            if iteration % 10 == 0:
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss / 1e6)
    early, late = statistics.median(sizes[2:5]), statistics.median(sizes[-3:])
    common.report("memory, iteration 190 against 40", [late], [early], "MB", at_most=1.02)


def main():
    parts = {part.__name__: part for part in (cost, sampling, learning, memory)}
    with common.user() as user:
        os.environ.update(user.variables)
        ray_notebook.start(num_cpus=2, object_store_memory="300MB", quiet=True)
        import ray.rllib  # noqa: F401

        logging.disable(logging.WARNING)
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
