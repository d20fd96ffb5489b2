"""Rendering: precomputed tiles, with lighting for the time of day.

The arithmetic keeps Crafter's order and precision: float64, except for Pillow's colour blend, which is float32.
The casts to int32 keep numba from widening to int64, which would stop the loops from vectorising.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32, int32, uint64

from crafter_engine import rng
from crafter_engine.data import RIPE_AGE, VARIANT_COUNT, Kind
from crafter_engine.jit import copy_array, jit
from crafter_engine.state import EMPTY_SLOT, PLAYER_SLOT, World, is_inside
from crafter_engine.textures import COLUMNS, ITEM_ROWS, WORLD_ROWS, Sprite, Tiles

CELLS = COLUMNS * WORLD_ROWS
NIGHT_DAYLIGHT = 0.5  # frames have noise below this daylight


class Canvas(NamedTuple):
    """One thread's scratch buffers."""

    pixels: np.ndarray  # the visible tiles, concatenated
    noisy: np.ndarray  # `pixels` with the night noise
    rgb: np.ndarray  # `pixels` after lighting, three bytes per pixel
    words: np.ndarray  # two random words per pixel
    word_pairs: np.ndarray  # `words` in the order of `pixels`
    tile_ids: np.ndarray  # which tile each segment of `pixels` shows
    segment_of_cell: np.ndarray


def make_canvas(tiles: Tiles) -> Canvas:
    size = CELLS * tiles.tile_size**2
    pixels, noisy = np.empty((2, size), int32)
    rgb = np.empty(3 * size, np.uint8)
    words = np.empty(2 * size, np.uint32)
    word_pairs = np.empty((2, size), np.uint32)
    return Canvas(pixels, noisy, rgb, words, word_pairs, *np.empty((2, CELLS), np.int64))


@jit
def draw_frame(world: World, daylight: float, tiles: Tiles, canvas: Canvas, frame: np.ndarray) -> None:
    """Fill `frame`, shaped [rows, columns * 3]. At night this draws from the game's random stream, as Crafter does."""
    is_night = daylight < NIGHT_DAYLIGHT
    area = tiles.tile_size**2
    pixels = canvas.pixels[: gather_tiles(world, tiles, canvas, is_night) * area]
    if is_night:
        add_noise(world, 2 * (NIGHT_DAYLIGHT - daylight), tiles, canvas)
    else:
        copy_array(pixels, canvas.noisy)
    apply_lighting(pixels, canvas.noisy, daylight, tiles.rounding)
    if world.player.sleeping:
        apply_sleep_filter(pixels)
    to_bytes(pixels, canvas.rgb)
    frame[:] = 0
    for cell in range(CELLS):
        paste_tile(canvas.rgb[canvas.segment_of_cell[cell] * 3 * area :], tiles.tile_size, cell, frame)
    for item, amount in enumerate(world.player.inventory):
        if amount:
            paste_tile(tiles.items[item, amount], tiles.tile_size, CELLS + item, frame)


@jit
def get_tile_indices(world: World, x: int, y: int) -> tuple[int | np.int64, int]:
    """Return the ground and sprite indices into `Tiles.world`."""
    if not is_inside(x, y):
        return 0, Sprite.NONE * VARIANT_COUNT
    ground = np.int64(world.material[x, y]) * VARIANT_COUNT + np.int64(world.variant[x, y])
    if world.occupant[x, y] == EMPTY_SLOT:
        return ground, Sprite.NONE * VARIANT_COUNT
    creature = world.creatures[world.occupant[x, y]]
    if creature.kind == Kind.PLAYER and world.player.sleeping:
        return ground, Sprite.ASLEEP * VARIANT_COUNT
    if creature.age > RIPE_AGE:
        return ground, Sprite.RIPE * VARIANT_COUNT
    return (
        ground,
        creature.kind * VARIANT_COUNT + creature.variant + creature.facing,
    )  # a kind has variants or directions, not both


@jit
def gather_tiles(world: World, tiles: Tiles, canvas: Canvas, is_night: bool) -> int:
    """Copy the visible tiles to the canvas and return their count. By day, duplicate tiles are copied once."""
    body = world.creatures[PLAYER_SLOT]
    count = 0
    for cell in range(CELLS):
        x, y = body.x + cell % COLUMNS - COLUMNS // 2, body.y + cell // COLUMNS - WORLD_ROWS // 2
        ground, sprite = get_tile_indices(world, x, y)
        canvas.tile_ids[count] = ground * tiles.world.shape[1] + sprite
        segment = count if is_night else 0
        while canvas.tile_ids[segment] != canvas.tile_ids[count]:
            segment += 1
        canvas.segment_of_cell[cell] = segment
        if segment == count:
            copy_array(tiles.world[ground, sprite], canvas.pixels[count * tiles.tile_size**2 :])
            count += 1
    return count


@jit
def unpack_pixel(pixel: int32) -> tuple[int32, int32, int32]:
    return int32(pixel & 255), int32(pixel >> 8 & 255), int32(pixel >> 16)


@jit
def pack_pixel(red: float, green: float, blue: float) -> int32:
    return int32(int32(red) | int32(green) << 8 | int32(blue) << 16)


@jit
def compute_luma(pixel: int32) -> int32:
    """Pillow's conversion to grey."""
    red, green, blue = unpack_pixel(pixel)
    return int32(int32(19595 * red + 38470 * green + 7471 * blue + 32768) >> 16)


@jit
def add_noise(world: World, amount: float, tiles: Tiles, canvas: Canvas) -> None:
    pixels = canvas.pixels
    noisy = canvas.noisy
    word_pairs = canvas.word_pairs
    rng.fill_words(world.stream, canvas.words)
    for i in range(len(pixels)):  # a separate loop, because indexed loads would stop the next one from vectorizing
        word_index = uint64(2 * tiles.noise_order[i])
        word_pairs[0, i] = canvas.words[word_index]
        word_pairs[1, i] = canvas.words[word_index + uint64(1)]
    for i in range(len(pixels)):
        weight = amount * tiles.vignette[i]
        noise = weight * (32 + 95 * rng.to_uniform(word_pairs[0, i], word_pairs[1, i]))
        red, green, blue = unpack_pixel(pixels[i])
        noisy[i] = pack_pixel((1 - weight) * red + noise, (1 - weight) * green + noise, (1 - weight) * blue + noise)


@jit
def shade_channel(clean: int32, noisy: int32, grey: int32, tint: float, daylight: float, rounding: float) -> float:
    """Interpolate one channel between its daytime value and a desaturated, tinted value."""
    faded = int32(float32(grey) + float32(0.4) * float32(int32(noisy - grey)) + float32(rounding))
    return daylight * clean + (1 - daylight) * (0.5 * faded + 0.5 * tint)


@jit
def apply_lighting(pixels: np.ndarray, noisy: np.ndarray, daylight: float, rounding: float) -> None:
    for i in range(len(pixels)):
        clean = unpack_pixel(pixels[i])
        dark = unpack_pixel(noisy[i])
        grey = compute_luma(noisy[i])
        pixels[i] = pack_pixel(
            shade_channel(clean[0], dark[0], grey, 0.0, daylight, rounding),
            shade_channel(clean[1], dark[1], grey, 16.0, daylight, rounding),
            shade_channel(clean[2], dark[2], grey, 64.0, daylight, rounding),
        )


@jit
def apply_sleep_filter(pixels: np.ndarray) -> None:
    """Convert to grey at half brightness with a blue tint, as Crafter does while the player sleeps."""
    for i in range(len(pixels)):
        half = compute_luma(pixels[i]) >> 1
        pixels[i] = pack_pixel(half, half, half + 8)


@jit
def to_bytes(pixels: np.ndarray, rgb: np.ndarray) -> None:
    for i in range(len(pixels)):
        rgb[3 * i], rgb[3 * i + 1], rgb[3 * i + 2] = unpack_pixel(pixels[i])


@jit
def paste_tile(tile: np.ndarray, tile_size: int, cell: int, frame: np.ndarray) -> None:
    border = (len(frame) - tile_size * (WORLD_ROWS + ITEM_ROWS)) // 2
    top, left = border + cell // COLUMNS * tile_size, border + cell % COLUMNS * tile_size
    for row in range(tile_size):
        copy_array(tile[row * 3 * tile_size : (row + 1) * 3 * tile_size], frame[top + row][3 * left :])
