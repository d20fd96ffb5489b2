"""The Gymnasium interfaces."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from stable_baselines3 import PPO

from crafter_engine import batch, jit
from crafter_engine.snapshot import CHECKSUM
from crafter_engine.state import WORLD
from crafter_ood_env import CrafterEnv, CrafterVectorEnv, InputError

ENV_ID = "CrafterOOD-v0"


def make_actions(steps, envs=None, seed=0):
    return np.random.default_rng(seed).integers(17, size=(steps, envs) if envs else steps)


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual = [actual[key] for key in expected]
        expected = list(expected.values())
    if isinstance(expected, tuple | list) or getattr(expected, "dtype", None) == np.object_:
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b)
    else:
        assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)
        assert np.array_equal(actual, expected)


def test_check_env():
    check_env(gym.make(ENV_ID, render_mode="rgb_array").unwrapped)


def test_stable_baselines_trains_on_it():
    assert PPO("CnnPolicy", gym.make(ENV_ID), n_steps=256, n_epochs=1, device="cpu").learn(256).num_timesteps == 256


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_vector_env_matches_sync_vector_env(mode):
    actual = gym.make_vec(ENV_ID, 4, autoreset_mode=mode, length=170, variant_probs=0.5)
    expected = gym.make_vec(ENV_ID, 4, "sync", {"autoreset_mode": mode}, length=170, variant_probs=0.5)
    assert isinstance(actual, CrafterVectorEnv)
    assert (actual.observation_space, actual.action_space) == (expected.observation_space, expected.action_space)
    assert_same(actual.reset(seed=5), expected.reset(seed=5))
    endings = set()
    for action in make_actions(400, 4):
        assert_same(result := actual.step(action), expected.step(action))
        endings |= set(zip(result[2].tolist(), result[3].tolist(), strict=True))
        if mode is AutoresetMode.DISABLED and (mask := result[2] | result[3]).any():
            assert_same(actual.reset(options={"reset_mask": mask}), expected.reset(options={"reset_mask": mask}))
    assert {(True, False), (False, True)} <= endings


def test_threads_change_nothing():
    one, two = (CrafterVectorEnv(64, "SameStep", threads, length=20) for threads in (1, 2))
    assert_same(one.reset(seed=1), two.reset(seed=1))
    for action in make_actions(30, 64):
        assert_same(one.step(action), two.step(action))


def test_returned_arrays_are_never_overwritten():
    envs = gym.make_vec(ENV_ID, 2, autoreset_mode="SameStep", length=7)
    kept = [envs.reset(seed=0)] + [envs.step(action) for action in make_actions(20, 2)]
    fresh = gym.make_vec(ENV_ID, 2, autoreset_mode="SameStep", length=7)
    assert_same(kept[0], fresh.reset(seed=0))
    for result, action in zip(kept[1:], make_actions(20, 2), strict=True):
        assert_same(result, fresh.step(action))


def test_rendering_does_not_change_the_night_noise():
    rendered, plain = (gym.make(ENV_ID, render_mode="rgb_array", length=165) for _ in range(2))
    for env in rendered, plain:
        env.reset(seed=0)
        env.unwrapped.batch.worlds["step"] = 150
    for _ in range(15):
        assert rendered.render().shape == (576, 576, 3)
        assert data_equivalence(rendered.step(0), plain.step(0), exact=True)


def test_a_saved_state_replays_in_another_env():
    first, second = (CrafterVectorEnv(3, variant_probs=0.25, length=160) for _ in range(2))
    first.reset(seed=2)
    for action in make_actions(150, 3):
        first.step(action)
    second.set_state(first.get_state())
    for action in make_actions(200, 3, seed=1):
        assert_same(first.step(action), second.step(action))
    with pytest.raises(ValueError, match="another variant_probs"):
        CrafterVectorEnv(3).set_state(first.get_state())
    with pytest.raises(ValueError, match="num_envs=2"):
        CrafterVectorEnv(2).set_state(first.get_state())


def test_held_out_worlds_are_other_worlds():
    maps = [CrafterEnv(held_out=held_out).reset(seed=1)[1]["semantic"] for held_out in (False, True)]
    assert (maps[0] != maps[1]).mean() > 0.3


def test_world_record_is_under_100_kb():
    assert WORLD.itemsize < 100_000


@pytest.mark.parametrize("action", [-1, 17, 2**40, 1.5, None])
def test_a_bad_action_is_an_error(action):
    env = CrafterEnv()
    envs = CrafterVectorEnv(2)
    env.reset()
    envs.reset()
    with pytest.raises(ValueError, match="action"):
        env.step(action)
    with pytest.raises(ValueError, match="action"):
        envs.step([0, action])


def test_step_requires_a_running_episode():
    env = CrafterEnv(length=1)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    assert env.step(0)[2:4] == (False, True)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"variant_probs": 88}, "did you mean 0.88"),
        ({"variant_probs": float("nan")}, "between 0 and 1"),
        ({"variant_probs": [0.5, 0.5]}, "one probability or four"),
        ({"inventory": "False"}, "inventory must be True or False"),
        ({"held_out": "no"}, "held_out must be True or False"),
        ({"reward": None}, "reward must be True or False"),
        ({"variant_probs": [0.5] * 4}, "sum to 2"),
        ({"image_size": 8}, "image_size"),
        ({"abundance": "easy3"}, "easy2"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(ValueError, match=message):
        gym.make(ENV_ID, **keywords)


def test_a_warm_start_is_silent_and_needs_no_torch():
    CrafterEnv().reset()
    code = (
        "import gymnasium, sys; gymnasium.make('crafter_ood_env:CrafterOOD-v0').reset(); print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (result.stdout.strip(), result.stderr) == ("False", "")


def overwrite_arrays(value):
    """Modify every array in a result, as a careless caller might."""
    if isinstance(value, dict | tuple) or getattr(value, "dtype", None) == np.object_:
        for item in value.values() if isinstance(value, dict) else value:
            overwrite_arrays(item)
    elif isinstance(value, np.ndarray):
        value[...] = 1


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("seed", range(2))
def test_random_call_sequences_match_sync_vector_env(mode, seed):
    rng = np.random.default_rng(seed)
    keywords = {"length": [None, 190][seed], "reward": bool(seed), "image_size": 27, "render_mode": "rgb_array"}
    actual = gym.make_vec(ENV_ID, 3, autoreset_mode=mode, **keywords)
    expected = gym.make_vec(ENV_ID, 3, "sync", {"autoreset_mode": mode}, **keywords)

    def call_both(name, *inputs, **keywords):
        expected_result = getattr(expected, name)(*copy.deepcopy(inputs), **copy.deepcopy(keywords))
        result = getattr(actual, name)(*inputs, **keywords)
        assert_same(result, expected_result)
        overwrite_arrays((result, inputs, keywords))
        return expected_result

    call_both("reset", seed=seed)
    for draw in rng.random(700):
        if draw < 0.002:
            call_both("reset", seed=[7, None, 2**40])
        elif draw < 0.03:  # environment 0 is never in the mask, so that it reaches the night
            mask = np.array([False, True, draw < 0.01])
            call_both("reset", seed=[None, int(rng.integers(99)), None], options={"reset_mask": mask})
        elif draw < 0.04:
            call_both("render")
        else:
            _, _, terminated, truncated, _ = call_both("step", rng.integers(17, size=3))
            if draw < 0.2 or (terminated | truncated).any():
                actual.set_state(actual.get_state().tobytes())
            if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
                call_both("reset", options={"reset_mask": terminated | truncated})


def test_partial_reset_works_after_set_state_in_a_new_env():
    source, target = (CrafterVectorEnv(2, "disabled", length=3) for _ in range(2))
    source.reset(seed=0)
    for _ in range(3):
        source.step([1, 2])
    target.set_state(source.get_state())
    options = {"reset_mask": np.array([True, False])}
    assert_same(target.reset(options=options), source.reset(options=options))


@pytest.mark.parametrize("spelling", ["same-step", "SameStep", "SAME_STEP", "same_step", AutoresetMode.SAME_STEP])
def test_autoreset_mode_spellings(spelling):
    assert gym.make_vec(ENV_ID, autoreset_mode=spelling).metadata["autoreset_mode"] is AutoresetMode.SAME_STEP


@pytest.mark.parametrize("seed", [[1.5, 2.5], [1, -1], [1, "2"], [True, 1], 1.5, -1, "12", [1]])
def test_invalid_seeds_are_refused_before_any_is_applied(seed):
    envs = CrafterVectorEnv(2)
    envs.reset(seed=9)
    state = envs.get_state()
    with pytest.raises(InputError, match="seed"):
        envs.reset(seed=seed)
    assert np.array_equal(envs.get_state(), state)


def test_spec_metadata_and_standard_wrappers():
    envs = gym.make_vec(ENV_ID, 2, max_episode_steps=3, length=None, variant_probs=0.5)
    assert_same(gym.make_vec(envs.spec).reset(seed=0), envs.reset(seed=0))
    wrappers = gym.wrappers.vector
    assert wrappers.DictInfoToList(envs).reset()[1][1]["inventory"]["health"] == 9
    envs = wrappers.RecordEpisodeStatistics(wrappers.GrayscaleObservation(envs))
    envs.reset(seed=0)
    frames, _, _, truncated, info = [envs.step([0, 0]) for _ in range(3)][-1]
    assert (frames.shape, truncated.all(), info["episode"]["l"].tolist()) == ((2, 64, 64), True, [3, 3])
    gym.make(ENV_ID).metadata["render_fps"] = 1
    assert gym.make(ENV_ID).metadata["render_fps"] == 10


def test_pickled_env_continues_the_same_game():
    env = gym.make(ENV_ID)
    env.reset(seed=0)
    clone = pickle.loads(pickle.dumps(env))
    for action in make_actions(30):
        assert_same(clone.step(action), env.step(action))


def test_reward_false_zeroes_the_reward_but_not_the_info():
    env = gym.make(ENV_ID, reward=False)
    env.reset(seed=0)
    env.unwrapped.batch.worlds["material"][0, 32, 33] = 6  # a tree, below the player
    _, reward, _, _, info = env.step(5)
    assert (reward, info["reward"]) == (0, 1)


def test_length_none_runs_past_the_default_limit():
    env = CrafterEnv(length=None, image_size=18)
    env.reset(seed=0)
    for _ in range(10_100):
        env.batch.worlds["player"]["inventory"] = 9
        assert env.step(0)[2:4] == (False, False)


def test_step_info_false_gives_info_only_at_the_end_of_an_episode():
    actual = gym.make(ENV_ID, step_info=False, length=3)
    expected = gym.make(ENV_ID, length=3)
    assert_same(actual.reset(seed=0), (expected.reset(seed=0)[0], {}))
    for _ in range(2):
        assert_same(actual.step(1), (*expected.step(1)[:4], {}))
    assert_same(actual.step(1), expected.step(1))


def test_any_flipped_bit_in_a_state_is_refused():
    env = CrafterEnv()
    env.reset(seed=0)
    state = env.get_state()
    for index in [100, 116, *np.random.default_rng(0).integers(len(state), size=200)]:
        damaged = state.copy()
        damaged[index] ^= 1
        with pytest.raises(InputError, match="damaged"):
            env.set_state(damaged)
    assert np.array_equal(env.get_state(), state)


def test_state_without_a_checksum_loads_and_is_validated():
    """0.1.0 saved no checksum. A damaged state that passes validation must still be safe to step."""
    env = CrafterEnv()
    env.reset(seed=0)
    state = env.get_state()
    state.view(CHECKSUM)["crc"] = 0
    env.set_state(state)
    rng = np.random.default_rng(0)
    refused_count = 0
    for name in WORLD.names * 20:
        damaged = state.copy()
        dtype, offset = WORLD.fields[name]
        damaged[offset + rng.integers(min(dtype.itemsize, 400))] = rng.integers(256)
        try:
            env.set_state(damaged)
            env.step(5)
        except (InputError, gym.error.ResetNeeded):
            refused_count += 1
    assert 100 < refused_count < 20 * len(WORLD.names)


def count_queued_tasks():
    envs = CrafterVectorEnv(64, threads=2, image_size=18)
    envs.reset(seed=0)
    for _ in range(200):
        envs.step(np.zeros(64, int))
    pool = batch.get_thread_pool(1, batch.os.getpid())
    pool.submit(int).result(timeout=20)
    return pool._work_queue.qsize()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_child_gets_working_threads_and_retains_no_tasks():
    assert count_queued_tasks() == 0
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(count_queued_tasks) == 0


def test_cache_errors_name_the_environment_variable(tmp_path, monkeypatch):
    source = "def do_nothing(value):\n    pass\n"
    (tmp_path / "module.py").write_text(source)
    namespace = {"__name__": "__main__"}
    exec(compile(source, tmp_path / "module.py", "exec"), namespace)
    monkeypatch.setattr(jit.numba.config, "CACHE_DIR", "")
    jit.compile_cached(namespace["do_nothing"], (1,), b"", "Compiling")
    (data_path,) = tmp_path.rglob("*.nbc")
    data_path.write_bytes(data_path.read_bytes()[:100])
    with pytest.raises(OSError, match=f"{data_path.parent} is damaged.*NUMBA_CACHE_DIR"):
        jit.compile_cached(namespace["do_nothing"], (1,), b"", "Compiling")
    exec(compile(source, "file with no cache directory", "exec"), namespace)
    with pytest.raises(OSError, match="no writable cache directory: set NUMBA_CACHE_DIR"):
        jit.compile_cached(namespace["do_nothing"], (1,), b"", "Compiling")
