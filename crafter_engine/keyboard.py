"""Interactive play with Crafter's keys, through `gymnasium.utils.play`."""

import sys
from dataclasses import asdict, dataclass
from typing import Any

import gymnasium as gym
import tyro

from crafter_engine.data import ACTIONS
from crafter_engine.settings import InputError, check_integer, check_seed

KEYS = {  # pygame's key names, as crafter.run_gui maps them
    "a": "move_left",
    "d": "move_right",
    "w": "move_up",
    "s": "move_down",
    "space": "do",
    "tab": "sleep",
    "r": "place_stone",
    "t": "place_table",
    "f": "place_furnace",
    "p": "place_plant",
    "1": "make_wood_pickaxe",
    "2": "make_stone_pickaxe",
    "3": "make_iron_pickaxe",
    "4": "make_wood_sword",
    "5": "make_stone_sword",
    "6": "make_iron_sword",
}


@dataclass
class Options:
    """Play Crafter or CrafterOOD by keyboard. Escape quits."""

    variant_probs: tuple[float, ...] = (1.0,)
    """probability of variant 1, with the rest split evenly; or four probabilities"""
    abundance: str = "default"
    """object counts: default, easy2, easy4, hard2, hard4 or mix4"""
    inventory: bool = True
    """show the inventory and the player's needs"""
    texture_dir: str | None = None
    """a directory of tree1.png ... skeleton3.png to use as variants 2-4"""
    seed: int | None = None
    """play this world in every episode; by default each episode has a random world"""
    fps: int = 5
    """steps per second"""


def play_game(options: Options) -> None:
    keywords = asdict(options)
    check_seed(keywords.pop("seed"))
    check_integer("--fps", keywords.pop("fps"), 1, 1000)
    env = gym.make("CrafterOOD-v0", render_mode="rgb_array", **keywords)
    try:
        import pygame
    except ImportError:
        raise InputError('playing needs pygame: pip install -e ".[play]"') from None
    from gymnasium.utils.play import play

    deferred_events: list[Any] = []
    unlocked: set[str] = set()

    def handle_step(*transition: Any) -> None:
        # `play` drops a key that is pressed and released between two steps, so such a release is deferred by a step.
        events = deferred_events + pygame.event.get()
        deferred_events.clear()
        pressed_keys = set()
        for event in events:
            if event.type == pygame.KEYDOWN:
                pressed_keys.add(event.key)
            if deferred_events or (event.type == pygame.KEYUP and event.key in pressed_keys):
                deferred_events.append(event)
            else:
                pygame.event.post(event)
        *_, terminated, truncated, info = transition
        for name, count in info["achievements"].items():
            if count and name not in unlocked:
                unlocked.add(name)
                print(f"Achievement {len(unlocked)}/{len(info['achievements'])}: {name}", flush=True)
        if terminated or truncated:
            print(f"Episode ended with {len(unlocked)} achievement(s)", flush=True)
            unlocked.clear()

    print(*(f"{key:>6}  {action}" for key, action in KEYS.items()), sep="\n", flush=True)
    pygame.display.init()
    pygame.display.set_caption("Crafter")
    actions = {pygame.key.key_code(key): ACTIONS.index(action) for key, action in KEYS.items()}
    # `play` looks up the whole set of pressed keys. For two keys, the action that KEYS lists later wins.
    keys_to_action: Any = {(a, b): max(actions[a], actions[b]) for a in actions for b in actions if a < b}
    keys_to_action |= {(key,): action for key, action in actions.items()}
    play(env, fps=options.fps, callback=handle_step, keys_to_action=keys_to_action, seed=options.seed)


def main() -> None:
    try:
        play_game(tyro.cli(Options, prog="python -m crafter_ood_env"))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
