"""Crafter's images and CrafterOOD's variants, composited once into every tile that a frame can show."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from crafter_engine.data import ASSET_DIRECTORY, ITEM_MAX, ITEMS, MATERIALS, VARIANT_COUNT, make_constants
from crafter_engine.settings import InputError, require

COLUMNS = 9  # of the screen, in tiles
WORLD_ROWS = 7
ITEM_ROWS = 2
COLOURS = {  # of variants 2, 3 and 4
    "tree": [(83, 185, 82), (0, 255, 234), (255, 199, 15)],
    "cow": [(185, 185, 82), (82, 185, 184), (185, 82, 101)],
    "zombie": [(185, 131, 82), (104, 82, 185), (185, 185, 82)],
    "stone": [(45, 15, 255), (255, 0, 0), (79, 255, 0)],
    "coal": [(0, 255, 223), (255, 254, 0), (255, 0, 195)],
    "skeleton": [(255, 0, 230), (49, 0, 255), (0, 255, 16)],
}
BACKGROUNDS = {"tree": "grass", "stone": "path", "coal": "path"}  # behind the transparent parts of a user's texture
TREE_CROWN = [(1, 58, 1), (0, 91, 0), (0, 50, 0), (26, 122, 26), (5, 97, 5)]  # its other greens are grass and shadow

# What can occupy a tile. Each has VARIANT_COUNT images: its variants, or its directions, or the same image repeated.
Sprite = make_constants("Sprites", ["player", "cow", "zombie", "skeleton", "arrow", "plant", "ripe", "asleep", "none"])
DIRECTION_NAMES = ("left", "right", "up", "down")


class Tiles(NamedTuple):
    """Square tiles, each flattened row by row."""

    world: (
        np.ndarray
    )  # [material * VARIANT_COUNT + variant, sprite * VARIANT_COUNT + variant, pixel] as red | green << 8 | blue << 16
    items: np.ndarray  # [item, amount, byte]
    vignette: np.ndarray  # the night noise's weight at each pixel of the concatenated world tiles
    noise_order: np.ndarray  # the index of each of those pixels' random number
    tile_size: int  # a tile's side in pixels
    rounding: float  # what Pillow's blend adds before truncating


@functools.cache
def load_original(name: str) -> Image.Image:
    with Image.open(ASSET_DIRECTORY / f"{name}.png") as image:
        return image.convert("RGBA")


def compute_paint_mask(name: str) -> np.ndarray:
    """Return the weight of the variant's colour at each pixel, from 0 to 1."""
    pixels = np.array(load_original(name))
    red, green, blue, alpha = np.moveaxis(pixels, -1, 0)
    grey = (red == green) & (green == blue)
    masks = {
        "tree": (red > green) | (pixels[:, :, None, :3] == TREE_CROWN).all(-1).any(-1),
        "cow": alpha == 255,
        "zombie": alpha > 0,
        "stone": grey & (red >= 102) & (red <= 135),
        "coal": grey * ((red <= 83) + 0.3 * (red == 124)),
        "skeleton": grey & (alpha == 255) & (red >= 95) & (red <= 200),
    }
    return masks[name].astype(float)


def paint_variant(name: str, colour: tuple[int, int, int]) -> Image.Image:
    pixels = np.array(load_original(name))
    mask = compute_paint_mask(name)[..., None]
    pixels[..., :3] = np.rint((1 - mask) * pixels[..., :3] + mask * colour)
    return Image.fromarray(pixels)


def find_texture(directory: Path, name: str, number: int) -> Path:
    """Return the path of a user's texture. File names are case-insensitive, as on Windows and macOS."""
    expected_path = directory / f"{name}{number}.png"
    paths = sorted(path for path in directory.glob("*") if path.name.lower() == expected_path.name)
    require(paths, f"texture {expected_path} is missing: the directory needs 1, 2 and 3 of {', '.join(COLOURS)}")
    require(len(paths) == 1, f"texture {expected_path} is ambiguous: found {', '.join(path.name for path in paths)}")
    return paths[0]


def load_texture(directory: Path, name: str, number: int) -> Image.Image:
    path = find_texture(directory, name, number)
    try:
        with Image.open(path) as file:
            # Pillow's conversion clips 16-bit greys where it should scale them.
            image = (file.point(lambda value: value / 257) if file.mode == "I;16" else file).convert("RGBA")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"texture {path} is not a readable image: {error}") from None
    if name not in BACKGROUNDS:
        return image
    return Image.alpha_composite(load_original(BACKGROUNDS[name]).resize(image.size, Image.Resampling.NEAREST), image)


def load_variants(directory: Path | None) -> dict[str, list[Image.Image]]:
    """Return the four variants of each object that has variants."""
    return {
        name: [load_original(name)]
        + [
            load_texture(directory, name, i + 1) if directory else paint_variant(name, colour)
            for i, colour in enumerate(colours)
        ]
        for name, colours in COLOURS.items()
    }


def resize_image(image: Image.Image, side: float) -> np.ndarray:
    return np.array(image.resize((int(side), int(side)), Image.Resampling.NEAREST))


def alpha_composite(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """Composite RGBA over RGB in float32 and truncate, as Crafter does."""
    top = top.astype(np.float32) / 255
    bottom = bottom.astype(np.float32) / 255
    return (255 * (top[..., 3:] * top[..., :3] + (1 - top[..., 3:]) * bottom)).astype(np.uint8)


def pack_tiles(tiles: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(tiles.astype(np.int32), -1, 0)
    return np.ascontiguousarray((red | green << 8 | blue << 16).reshape(*tiles.shape[:2], -1))


def build_world_tiles(variants: dict[str, list[Image.Image]], tile_size: int) -> np.ndarray:
    images_by_name = {
        name: [load_original(f"{name}-{side}") for side in DIRECTION_NAMES] for name in ("player", "arrow")
    } | variants
    images_by_name["outside"] = [Image.new("RGBA", (1, 1), (127, 127, 127))] * VARIANT_COUNT

    def get_images(*names: str) -> list[np.ndarray]:
        return [
            resize_image(image, tile_size)
            for name in names
            for image in images_by_name.get(name) or [load_original(name)] * VARIANT_COUNT
        ]

    ground = np.stack(get_images(*MATERIALS))[..., :3]
    sprites = get_images("player", "cow", "zombie", "skeleton", "arrow", "plant", "plant-ripe", "player-sleep")
    return pack_tiles(np.stack([*(alpha_composite(sprite, ground) for sprite in sprites), ground], axis=1))


@functools.lru_cache(maxsize=8)
def build_item_tiles(tile_size: int, visible: bool) -> np.ndarray:
    """Return each item at each amount. Environments share the array, so it must not be modified."""
    tiles = np.zeros((len(ITEMS), ITEM_MAX.max() + 1, tile_size, tile_size, 3), np.uint8)
    for item, name in enumerate(ITEMS if visible else ()):
        corner = np.array(divmod(item, COLUMNS)) * tile_size
        for amount in range(1, ITEM_MAX[item] + 1):
            digit = load_original(str(amount) if amount <= 9 else "unknown")
            for image, margin, scale in (load_original(name), 0.1, 0.8), (digit, 0.4, 0.6):
                icon = resize_image(image, scale * tile_size)
                top, left = (corner + margin * tile_size).astype(int) - corner  # rounded on the screen, not in the tile
                area = tiles[item, amount, top : top + len(icon), left : left + len(icon)]
                area[:] = alpha_composite(icon, area)
    return tiles.reshape(*tiles.shape[:2], -1)


def measure_blend_rounding() -> float:
    """Pillow rounds down until 13.0 and to the nearest from 13.1. Crafter's frames follow it, so ours do."""
    return 0.5 * np.array(Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 2), 0.4)).item()


def build_tiles(variants: dict[str, list[Image.Image]], image_size: int, inventory: bool) -> Tiles:
    tile_size = image_size // COLUMNS
    width, height = COLUMNS * tile_size, WORLD_ROWS * tile_size
    xs, ys = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
    vignette = 1 - np.exp(-2 * (xs**2 + ys**2))
    noise_order = np.arange(width * height, dtype=np.uint32).reshape(width, height).T  # drawn column by column

    def reorder_by_tile(screen: np.ndarray) -> np.ndarray:
        return screen.reshape(WORLD_ROWS, tile_size, COLUMNS, tile_size).swapaxes(1, 2).flatten()

    world = build_world_tiles(variants, tile_size)
    items = build_item_tiles(tile_size, inventory)
    return Tiles(
        world, items, reorder_by_tile(vignette), reorder_by_tile(noise_order), tile_size, measure_blend_rounding()
    )
