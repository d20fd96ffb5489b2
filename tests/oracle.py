"""The crafter package as the tests' oracle, and a class that steps it in lockstep with our environment."""

import crafter
import gymnasium as gym
import numpy as np

import crafter_ood_env
from crafter_engine.data import ITEMS, MATERIALS, Kind
from crafter_engine.state import CREATURE, PLAYER_SLOT
from crafter_engine.textures import DIRECTION_NAMES

DIRECTIONS = dict(zip(DIRECTION_NAMES, [(-1, 0), (1, 0), (0, -1), (0, 1)], strict=True))


class Oracle(crafter.Env):
    """Crafter without its two sources of irreproducibility. docs/integration.md shows the same patch."""

    def _balance_chunk(self, chunk, objs):
        super()._balance_chunk(chunk, sorted(objs, key=lambda obj: self._world._obj_map[tuple(obj.pos)]))

    def _obs(self):
        return super().render()

    def render(self, size=None):
        random_state = self._world.random.get_state()
        frame = super().render(size)
        self._world.random.set_state(random_state)
        return frame


class LockstepEnvs:
    """Both environments. Every reset and step asserts that they agree. A scene is set in the oracle, then copied."""

    def __init__(self, seed, image_size=64, length=10_000, **settings):
        self.oracle = Oracle(size=(image_size, image_size), length=length, seed=seed)
        self.env = gym.make("CrafterOOD-v0", image_size=image_size, length=length, **settings).unwrapped
        self.reset(seed)

    @property
    def world(self):
        return self.oracle._world

    @property
    def player(self):
        return self.oracle._player

    def reset(self, seed=None):
        np.testing.assert_array_equal(self.env.reset(seed=seed)[0], self.oracle.reset())
        self.done = False

    def step(self, action):
        action = crafter_ood_env.ACTIONS.index(action) if isinstance(action, str) else action
        frame, self.reward, terminated, truncated, self.info = self.env.step(action)
        expected_frame, expected_reward, self.done, expected_info = self.oracle.step(action)
        assert self.info.keys() == expected_info.keys()
        for key, value in expected_info.items():
            same = np.array_equal(self.info[key], value) if isinstance(value, np.ndarray) else self.info[key] == value
            assert same, f"{key} differs at step {self.oracle._step}"
        assert np.array_equal(frame, expected_frame), f"frames differ at step {self.oracle._step}"
        assert self.reward == expected_reward
        assert (terminated, truncated) == (self.player.health <= 0, self.oracle._step == self.oracle._length)
        assert (terminated or truncated) == self.done
        assert self.env.batch.worlds["stream"]["position"][0] == self.world.random.get_state()[2]

    def run_actions(self, *actions):
        for action in actions:
            self.step(action)

    def clear_world(self, material="grass"):
        """Fill the map with `material`, and remove every object but the player."""
        self.world._mat_map[:] = MATERIALS.index(material)
        for obj in self.world.objects[1:]:
            self.world.remove(obj)

    def set_scene(self, at=None, facing=None, tiles=None, creatures=(), step=None, **inventory):
        """Change the scene in both environments. A creature is (class name, position, {attribute: value})."""
        if at is not None and tuple(self.player.pos) != at:
            self.world.move(self.player, at)
        self.player.facing = DIRECTIONS.get(facing, self.player.facing)
        self.player.inventory.update(inventory)
        self.oracle._last_health = self.player.health
        self.oracle._step = self.oracle._step if step is None else step
        for position, material in (tiles or {}).items():
            self.world[position] = material
        for name, position, attributes in creatures:
            extra = {"Zombie": [self.player], "Skeleton": [self.player], "Arrow": [None]}.get(name, [])
            obj = getattr(crafter.objects, name)(self.world, position, *extra)
            for key, value in attributes.items():
                setattr(obj, key, np.array(DIRECTIONS[value]) if key == "facing" else value)
            self.world.add(obj)
        self.copy_scene()

    def copy_scene(self):
        actual = self.env.batch.worlds[0]
        player = self.player
        actual["step"] = self.oracle._step
        actual["material"] = self.world._mat_map
        actual["variant"] = 0
        actual["player"] = (
            [player.inventory[name] for name in ITEMS],
            list(player.achievements.values()),
            *(player._hunger, player._thirst, player._fatigue, player._recover, player._last_health, player.sleeping),
        )
        actual["occupant"] = 0
        for slot, obj in enumerate(self.world.objects, PLAYER_SLOT):
            kind = getattr(Kind, type(obj).__name__.upper())
            facing = list(DIRECTIONS.values()).index(tuple(getattr(obj, "facing", (-1, 0))))
            cooldown = getattr(obj, "cooldown", getattr(obj, "reload", 0))
            age = getattr(obj, "grown", 0)
            actual["creatures"][slot] = np.array((kind, *obj.pos, obj.health, facing, 0, cooldown, age), CREATURE)
            actual["occupant"][tuple(obj.pos)] = slot
            actual["slot_count"] = slot + 1
        order = [x // 12 * 6 + y // 12 for x, _, y, _ in self.world.chunks]
        actual["chunk_order"][: len(order)] = order
        actual["chunk_count"] = len(order)
        actual["chunk_visited"] = np.isin(range(36), order)
        for chunk in range(36):
            x, y = 12 * (chunk // 6), 12 * (chunk % 6)
            tiles = self.world._mat_map[x : x + 12, y : y + 12]
            actual["chunk_material_counts"][chunk] = np.bincount(tiles.ravel(), minlength=len(MATERIALS))
