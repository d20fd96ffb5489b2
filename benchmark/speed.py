"""Times the environment beside crafter, and each agent beside Stable-Baselines3. Run it on an idle machine."""

import functools
import itertools
import multiprocessing
import resource
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import crafter
import gymnasium as gym
import numpy as np
import tyro
from internal.experiments import AGENTS, load_script, parse_args, resolve_agent, run_tool

import crafter_ood_env as ood
from crafter_ood_env import require

ENV_ID = "crafter_ood_env:CrafterOOD-v0"
Round = Callable[[], int]  # runs one timed round, and returns its number of environment steps
Workload = Callable[[], Round]  # the untimed set-up


@dataclass
class Options:
    """Time each workload in its own process, in alternating rounds. Rates are medians over the rounds."""

    only: tuple[str, ...] = ("env", *AGENTS)
    """env, and the agents to time"""
    rounds: int = 5
    """number of timed rounds, after one warm-up round"""
    peers: bool = True
    """include Stable-Baselines3, which needs the dev extra"""
    flags: str = ""
    """flags for the scripts, as in --flags='--device cuda --cuda-graphs'"""


def set_up_single_env(interface: str) -> Round:
    env: Any
    if interface == "gymnasium":
        env = gym.make(ENV_ID)
        env.reset(seed=0)
    else:
        env = crafter.Env(seed=0) if interface == "crafter" else ood.Env(seed=0)
        env.reset()
    actions = np.random.default_rng(0).integers(17, size=1500 if interface == "crafter" else 40_000).tolist()

    def run_round() -> int:
        for action in actions:
            if any(env.step(action)[2:-1]):
                env.reset()
        return len(actions)

    return run_round


def make_vector_round(envs: Any, step_count: int) -> Round:
    actions = np.random.default_rng(0).integers(17, size=(max(400, step_count // envs.num_envs), envs.num_envs))

    def run_round() -> int:
        for action in actions:
            envs.step(action)
        return actions.size

    return run_round


def set_up_native_envs(env_count: int, **keywords: Any) -> Round:
    envs = gym.make_vec(ENV_ID, env_count, **keywords)
    envs.reset(seed=0)
    return make_vector_round(envs, 80_000)


def set_up_wrapped_envs(interface: str, step_info: bool) -> Round:
    """Set up 16 single environments under RecordStats, in another library's vector environment."""
    directory = tempfile.TemporaryDirectory()
    wrapper: Any = functools.partial(ood.RecordStats, directory=directory.name)
    envs: Any
    if interface == "sb3":
        from stable_baselines3.common.env_util import make_vec_env

        envs = make_vec_env(ENV_ID, 16, seed=0, wrapper_class=wrapper, env_kwargs={"step_info": step_info})
        envs.reset()
    else:
        envs = gym.make_vec(ENV_ID, 16, interface, wrappers=[wrapper], step_info=step_info)
        envs.reset(seed=0)
    envs.log_directory = directory  # keeps the directory until the process exits
    return make_vector_round(envs, 16_000)


def set_up_training(agent_name: str, flags: str, is_peer: bool) -> Round:
    """A round is a rollout and its update. On a CPU, a full trunk gets a one-minibatch rollout: same cost per step."""
    import torch

    torch.set_flush_denormal(not is_peer)  # as a script's command line does
    path, argv = resolve_agent(agent_name, shlex.split(flags))
    script = load_script(path)
    args = script.prepare(parse_args(path, argv))
    if args.device == "cpu" and agent_name != "lstm" and getattr(args, "conv_layers", 0) > 1:
        args = replace(args, num_steps=args.minibatch_size // args.num_envs)
    if is_peer:
        from internal.sb3_baselines import make_baseline

        baseline = make_baseline(agent_name, args)
        return lambda: baseline.learn(args.batch_size, reset_num_timesteps=False) and args.batch_size
    ood.reuse_freed_memory()
    envs = script.make_envs(args, args.num_envs)
    agent = script.Agent(args).to(args.device)
    policy = script.make_policy(agent, args)
    train_step = script.make_train_step(agent, script.make_optimizer(agent, args), args)
    state = script.State(torch.from_numpy(envs.reset(seed=0)[0]))

    def run_round() -> int:
        rollout, _ = script.collect_rollout(agent, policy, envs, state, args)
        script.update_agent(train_step, script.sample_minibatches(rollout, args))
        return args.batch_size

    return run_round


PREPARED_ROUND: list[Round] = []  # each timing process holds one


def time_round(workload: Workload) -> tuple[float, float]:
    """Return the steps per second, and the process's peak memory in GB."""
    if not PREPARED_ROUND:
        PREPARED_ROUND.append(workload())
    start_time = time.perf_counter()
    rate = PREPARED_ROUND[0]() / (time.perf_counter() - start_time)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def compare_workloads(workloads: dict[str, Workload], round_count: int) -> None:
    """Print a row for each workload, with its speed as a multiple of the first one's."""
    pools = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in workloads}
    for future in [pools[name].submit(time_round, workload) for name, workload in workloads.items()]:
        future.result()  # the warm-up round
    measurements: dict[str, list[tuple[float, float]]] = {name: [] for name in workloads}
    for _, name in itertools.product(range(round_count), workloads):
        measurements[name].append(pools[name].submit(time_round, workloads[name]).result())
    rates = {name: [rate for rate, _ in pairs] for name, pairs in measurements.items()}
    reference_rate = statistics.median(next(iter(rates.values())))
    for name, own_rates in rates.items():
        pools[name].shutdown()
        rate = statistics.median(own_rates)
        cells = (
            f"{rate:,.{int(rate < 100)}f} | {min(own_rates):,.0f}-{max(own_rates):,.0f} | {rate / reference_rate:.1f}×"
        )
        print(f"| {name} | {cells} | {measurements[name][-1][1]:.1f} |", flush=True)


def list_env_workloads(include_peers: bool) -> dict[str, Workload]:
    workloads: dict[str, Workload] = {
        "crafter": functools.partial(set_up_single_env, "crafter"),
        "`crafter_ood_env.Env`": functools.partial(set_up_single_env, "drop-in"),
        "`gym.make`": functools.partial(set_up_single_env, "gymnasium"),
    }
    for env_count, thread_count in (16, 1), (256, 1), (256, 2):
        name = f"`make_vec`, {env_count} envs, {thread_count} thread(s)"
        workloads[name] = functools.partial(set_up_native_envs, env_count, threads=thread_count)
    workloads["`make_vec`, 16 envs, 72 pixels, variants, same-step"] = functools.partial(
        set_up_native_envs, 16, threads=1, image_size=72, variant_probs=0.25, autoreset_mode="SameStep"
    )
    interfaces = {"sync": "SyncVectorEnv", "async": "AsyncVectorEnv"} | (
        {"sb3": "make_vec_env"} if include_peers else {}
    )
    for (interface, title), step_info in itertools.product(interfaces.items(), (True, False)):
        name = f"`{title}`, 16 envs, `RecordStats`" + ("" if step_info else ", `step_info=False`")
        workloads[name] = functools.partial(set_up_wrapped_envs, interface, step_info)
    return workloads


def main() -> None:
    options = tyro.cli(Options)
    require(set(options.only) <= {"env", *AGENTS}, f"--only takes env, {', '.join(AGENTS)}")
    require(options.rounds > 0, "--rounds must be at least 1")
    print("| Workload | Steps/s | Range | Speed-up | Peak GB |\n|---|--:|--:|--:|--:|", flush=True)
    if "env" in options.only:
        compare_workloads(list_env_workloads(options.peers), options.rounds)
    for name in (name for name in AGENTS if name in options.only):
        title = AGENTS[name].title
        workloads: dict[str, Workload] = {}
        if options.peers and name != "tile":
            workloads[f"{title}, Stable-Baselines3"] = functools.partial(set_up_training, name, options.flags, True)
        workloads[title] = functools.partial(set_up_training, name, options.flags, False)
        compare_workloads(workloads, options.rounds)


if __name__ == "__main__":
    run_tool(main)
