"""Many worlds behind one compiled call, which threads share."""

import functools
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crafter_engine import game, render, rng, snapshot
from crafter_engine.data import ACHIEVEMENTS, AREA, CRAFTER_RULES, ITEMS, MATERIALS, Item
from crafter_engine.jit import atomic_increment, compile_cached, copy_array, jit, read_sources
from crafter_engine.settings import Settings
from crafter_engine.state import PLAYER_SLOT, WORLD, World
from crafter_engine.textures import Tiles, build_tiles, load_variants

COMPILED_INPUTS = read_sources(__file__) + repr(CRAFTER_RULES).encode()
RESET = -1  # commands, in addition to the actions 0 to 16
RENDER = -2
SKIP = -3
LARGE_FRAME_SIZE = 576  # 64-pixel tiles
MIN_WORLDS_PER_THREAD = 32  # with fewer, waking a thread costs more than it saves
REPORT = np.dtype(
    [
        ("inventory", np.int64, len(ITEMS)),
        ("achievements", np.int64, len(ACHIEVEMENTS)),
        ("player_pos", np.int64, 2),
        ("discount", np.float64),
        ("reward", np.float64),
        ("step", np.int64),
        ("episode_reward", np.float64),
        ("terminated", np.bool_),
        ("truncated", np.bool_),
        ("semantic", np.uint8, (AREA, AREA)),
    ],
    align=True,
)


class Outputs(NamedTuple):
    """Frames and REPORT records, indexed [row, world]. `run_worker` explains the rows."""

    frames: np.ndarray
    reports: np.ndarray


@jit
def write_report(world: World, reward: float, report: Any) -> None:
    body = world.creatures[PLAYER_SLOT]
    is_dead = world.player.inventory[Item.HEALTH] <= 0
    copy_array(world.player.inventory, report.inventory)
    copy_array(world.player.achievements, report.achievements)
    report.player_pos[0], report.player_pos[1] = body.x, body.y
    report.reward = reward
    report.discount = 1.0 - is_dead
    report.step = world.step
    report.episode_reward = world.episode_reward
    report.terminated = is_dead
    report.truncated = world.step >= world.settings.length
    copy_array(world.material, report.semantic)
    for slot in range(PLAYER_SLOT, world.slot_count):
        creature = world.creatures[slot]
        report.semantic[creature.x, creature.y] = len(MATERIALS) + creature.kind


def run_worker(
    worlds: np.ndarray,
    frame_streams: np.ndarray,
    commands: np.ndarray,
    queue: np.ndarray,
    counter: np.ndarray,
    frames: np.ndarray,
    reports: np.ndarray,
    daylight: np.ndarray,
    tiles: Tiles,
    canvas: render.Canvas,
    scratch: np.ndarray,
) -> None:
    """Take world indices from `queue` until it is empty, and run each world's command. Threads share `counter`.

    If `frames` and `reports` have two rows, a world that finishes writes its last step to row 1 and is then reset.
    """
    while True:
        position = atomic_increment(counter)
        if position >= len(queue):
            return
        i = queue[position]
        world = worlds[i]
        command = commands[i]
        while command != SKIP:
            if command == RESET:
                game.reset_world(world, scratch[0])
            reward = game.step_world(world, command, daylight, scratch[0]) if command >= 0 else 0.0
            row = len(frames) - 1 if world.done else 0
            if daylight[world.step] < render.NIGHT_DAYLIGHT:
                frame_streams[i] = world.stream
            render.draw_frame(world, daylight[world.step], tiles, canvas, frames[row, i])
            write_report(world, reward, reports[row, i])
            command = RESET if row else SKIP


def make_workspace(tiles: Tiles) -> tuple[Tiles, render.Canvas, np.ndarray]:
    return tiles, render.make_canvas(tiles), np.empty(1, game.SCRATCH)


@functools.cache
def compile_worker() -> Any:
    tiles = build_tiles(load_variants(None), 18, inventory=False)
    integers = np.empty(1, np.int64)
    inputs = np.empty(1, WORLD), np.empty(1, rng.STREAM), integers, integers, integers
    outputs = np.empty((1, 1, 1, 1), np.uint8), np.empty((1, 1), REPORT)
    arguments = *inputs, *outputs, np.empty(1), *make_workspace(tiles)
    return compile_cached(run_worker, arguments, COMPILED_INPUTS, "Compiling the Crafter engine: about half a minute")


@functools.cache
def get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key, because a forked child inherits the pool without its threads."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="crafter")


class Renderer:
    """The tiles for one image size, with a workspace for each thread."""

    def __init__(self, tiles: Tiles, size: int, thread_count: int) -> None:
        self.size = size
        self.workspaces = [make_workspace(tiles) for _ in range(thread_count)]


class Batch:
    """`count` worlds with the same settings."""

    def __init__(self, count: int, settings: Settings, thread_count: int = 1) -> None:
        self.settings = settings
        self.variants = load_variants(None if settings.texture_dir is None else Path(settings.texture_dir).expanduser())
        thread_count = max(1, min(thread_count, count // MIN_WORLDS_PER_THREAD))
        self.renderer = self.make_renderer(settings.image_size, thread_count)
        self.renderers_by_size: dict[int, Renderer] = {}
        self.daylight = np.empty(0)
        self.daylight_margin = 0  # how many more steps the daylight table is known to cover
        self.worlds = np.zeros(count, WORLD)
        self.worlds["settings"] = settings.to_record()
        self.worlds["seed"] = [secrets.randbelow(2**31 - 1) for _ in range(count)]
        self.frame_streams = np.zeros(count, rng.STREAM)  # each random stream before the last frame's night noise

    def make_renderer(self, size: int, thread_count: int = 1) -> Renderer:
        return Renderer(build_tiles(self.variants, size, self.settings.inventory), size, thread_count)

    def set_seed(self, index: int, seed: int) -> None:
        """Make the next episode of world `index` the first of `crafter.Env(seed=seed)`."""
        self.worlds["seed"][index] = hash(seed)  # Crafter uses only the hash, which fits in 64 bits
        self.worlds["episode"][index] = 0

    def run_commands(self, commands: np.ndarray, autoreset: bool = False) -> Outputs:
        """Run one command for each world. The caller has validated `commands`."""
        return self.dispatch_workers(self.worlds, self.frame_streams, self.renderer, commands, 1 + autoreset)

    def render_frame(self, index: int, size: int = LARGE_FRAME_SIZE) -> np.ndarray:
        """Render a copy of world `index`, so that the night noise does not advance its random stream."""
        if size not in self.renderers_by_size:
            self.renderers_by_size[size] = self.make_renderer(size)
        return self.render_copies(self.worlds[[index]], self.renderers_by_size[size])[0]

    def render_last_observations(self, mask: np.ndarray) -> np.ndarray:
        """Reproduce the last frames of the worlds in `mask`. The caller may have modified the arrays it received."""
        worlds = self.worlds[mask]
        worlds["stream"] = self.frame_streams[mask]
        return self.render_copies(worlds, self.renderer)

    def render_copies(self, worlds: np.ndarray, renderer: Renderer) -> np.ndarray:
        commands = np.full(len(worlds), RENDER, np.int64)
        return self.dispatch_workers(worlds, np.empty(len(worlds), rng.STREAM), renderer, commands, 1).frames[0]

    def extend_daylight(self) -> None:
        """Make the daylight table cover the longest running episode. With length=None it has no fixed size."""
        max_step = int(self.worlds["step"].max())
        self.daylight = game.compute_daylight(2 ** (max_step + 512).bit_length())
        self.daylight_margin = 512

    def dispatch_workers(
        self, worlds: np.ndarray, frame_streams: np.ndarray, renderer: Renderer, commands: np.ndarray, row_count: int
    ) -> Outputs:
        if not self.daylight_margin:
            self.extend_daylight()
        self.daylight_margin -= 1
        count = len(worlds)
        size = renderer.size
        own_workspace, *other_workspaces = renderer.workspaces
        frames = np.empty((row_count, count, size, 3 * size), np.uint8)
        reports = np.empty((row_count, count), REPORT)
        # A reset costs hundreds of steps, so threads start with the worlds of lowest health, to balance their load.
        queue = np.argsort(worlds["player"]["inventory"][:, Item.HEALTH]) if other_workspaces else np.arange(count)
        job: Any = worlds, frame_streams, commands, queue, np.zeros(1, np.int64), frames, reports, self.daylight
        worker = compile_worker()
        futures = []
        for workspace in other_workspaces:
            futures.append(get_thread_pool(len(other_workspaces), os.getpid()).submit(worker, *job, *workspace))
        worker(*job, *own_workspace)
        for future in futures:
            if not future.cancel():  # a task that has not started would find the queue empty
                future.result()
        return Outputs(frames.reshape(row_count, count, size, size, 3), reports)

    def get_state(self) -> np.ndarray:
        return snapshot.serialize_worlds(self.worlds)

    def set_state(self, state: np.ndarray | bytes) -> None:
        worlds = snapshot.deserialize_worlds(state, self.worlds)
        # A state has no record of its last frame's noise, so only an unchanged stream can reproduce that frame.
        is_changed = worlds["stream"] != self.worlds["stream"]
        self.frame_streams[is_changed] = worlds["stream"][is_changed]
        self.worlds.view(np.uint8)[:] = worlds.view(np.uint8)
        self.daylight_margin = 0
