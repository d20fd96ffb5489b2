"""Winograd's F(8x8, 5x5) convolution (Lavin and Gray, 2016) and its gradients, on channels-last arrays.

An 8 x 8 tile of outputs takes 144 multiplications per pair of channels instead of 1,600. A strip is a row of tiles.
A block of strips is transformed vertically. Each of its 12 vertical frequencies then fits in the L2 cache while it is
transformed horizontally, multiplied by the kernels and transformed back.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
import torch

from crafter_engine.jit import compile_cached, jit, read_sources
from crafter_kernels.matmul import add_transposed_product, store_product
from crafter_kernels.vectors import (
    LANE_COUNT,
    add_vectors,
    fence_stores,
    keep_where_positive,
    make_linear_map,
    make_row_loader,
    make_row_storer,
)

SOURCES = read_sources(__file__)
KERNEL_SIZE = 5
PADDING = 2
TILE_SIZE = 8
POINT_COUNT = TILE_SIZE + KERNEL_SIZE - 1
BLOCK_TILE_COUNT = 54  # fewer stream the kernels too often, and more exceed the L2 cache


def make_vandermonde(column_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at five pairs of opposite points, at 0 and at infinity."""
    magnitudes = np.tan(np.pi * np.arange(1, 6) / POINT_COUNT) ** 0.75  # the least rounding error of those tried
    points = np.append(np.outer(magnitudes, [1, -1]), 0)
    return np.vstack([points[:, None] ** np.arange(column_count), np.eye(column_count)[-1]])


def factor_matrix(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sparse `halves` and `butterfly` for which `butterfly @ halves` is `matrix`.

    The rows of opposite points are the sum and the difference of an even and an odd part, which halves the work.
    """
    butterfly = np.eye(POINT_COUNT)
    butterfly[:10, :10] = np.kron(np.eye(5), [[1, 1], [1, -1]])
    return np.linalg.solve(butterfly, matrix).round(12), butterfly


KERNEL_MATRIX = make_vandermonde(KERNEL_SIZE)
TILE_FACTORS = factor_matrix(make_vandermonde(TILE_SIZE))
transform_window = make_linear_map(*factor_matrix(np.linalg.inv(make_vandermonde(POINT_COUNT)).T))  # 12 -> 12
transform_tile = make_linear_map(*TILE_FACTORS)  # 8 -> 12
restore_tile = make_linear_map(TILE_FACTORS[1].T, TILE_FACTORS[0].T)  # 12 -> 8
sum_tile = make_linear_map(np.pad(np.ones((1, TILE_SIZE)), [(0, 0), (PADDING, PADDING)]))  # 12 -> 1

load_row = make_row_loader(1)
load_tile = make_row_loader(TILE_SIZE)
load_window = make_row_loader(POINT_COUNT)
stream_tile = make_row_loader(TILE_SIZE, is_streaming=True)
stream_window = make_row_loader(POINT_COUNT, is_streaming=True)
store_rows = make_row_storer()
stream_rows = make_row_storer(is_streaming=True)


class Operands(NamedTuple):
    """`outputs = convolve(inputs, kernels) + bias`. An array with a first axis of length 0 turns its feature off.

    In a backward pass, `inputs` is the gradient of the layer's outputs, and `outputs` that of the layer's inputs.
    """

    inputs: np.ndarray  # [N, H, W, I]
    kernels: np.ndarray  # [12, 12, I, O], transformed
    bias: np.ndarray  # [1, W, O]
    outputs: np.ndarray  # [N, H, W, O], aligned to 64 bytes
    applies_relu: bool
    relu_outputs: np.ndarray  # [N, H, W, I]; `inputs` count as zero where these are not positive
    layer_inputs: np.ndarray  # [N, H, W, O], for `kernel_grad`


class Workspace(NamedTuple):
    """One thread's arrays, for blocks of S strips and T tiles. The caller gives each a first axis of threads."""

    input_strips: np.ndarray  # [12, S, W, I]
    output_strips: np.ndarray  # [12, S, W, O]; may be input_strips
    layer_strips: np.ndarray  # [12, S, W, O]
    input_tiles: np.ndarray  # [12, T, I]
    output_tiles: np.ndarray  # [12, T, O]
    kernel_grad: np.ndarray  # [12, 12, I, O], a result
    input_sums: np.ndarray  # [1, W, I], a result


@jit
def transform_strip(operands: Operands, workspace: Workspace, strip: int, image: int, row: int) -> None:
    """Transform vertically the strip that starts at `row` of `image`."""
    inputs = operands.inputs[image]
    target = workspace.input_strips[:, strip]
    sums = workspace.input_sums
    for offset in range(0, inputs[0].size, LANE_COUNT):
        window = stream_window(inputs, row - PADDING, offset)
        if len(operands.relu_outputs):
            window = keep_where_positive(window, stream_window(operands.relu_outputs[image], row - PADDING, offset))
        if len(sums):
            store_rows(sums, 0, offset, add_vectors(load_row(sums, 0, offset), sum_tile(window)))
        store_rows(target, 0, offset, transform_window(window))
    if len(operands.layer_inputs):
        inputs = operands.layer_inputs[image]
        target = workspace.layer_strips[:, strip]
        for offset in range(0, inputs[0].size, LANE_COUNT):
            store_rows(target, 0, offset, transform_tile(stream_tile(inputs, row, offset)))


@jit
def restore_strip(operands: Operands, workspace: Workspace, strip: int, image: int, row: int) -> None:
    outputs = operands.outputs[image]
    source = workspace.output_strips[:, strip]
    for offset in range(0, outputs[0].size, LANE_COUNT):
        tile = restore_tile(stream_window(source, 0, offset))
        if len(operands.bias):
            tile = add_vectors(tile, load_row(operands.bias, 0, offset))
        if operands.applies_relu:
            tile = keep_where_positive(tile, tile)
        stream_rows(outputs, row, offset, tile)


def make_horizontal_transform(load: Any, transform: Any, padding: int) -> Any:
    @jit
    def transform_strips(strips: np.ndarray, tiles: np.ndarray) -> None:
        """Transform `strips` [S, W, C] to `tiles` [12, T, C]."""
        tile = 0
        for strip in range(len(strips)):
            for column in range(0, strips.shape[1], TILE_SIZE):
                for offset in range(0, strips.shape[2], LANE_COUNT):
                    store_rows(tiles[:, tile], 0, offset, transform(load(strips[strip], column - padding, offset)))
                tile += 1

    return transform_strips


transform_windows = make_horizontal_transform(load_window, transform_window, PADDING)
transform_tiles = make_horizontal_transform(load_tile, transform_tile, 0)


@jit
def restore_tiles(tiles: np.ndarray, strips: np.ndarray) -> None:
    tile = 0
    for strip in range(len(strips)):
        for column in range(0, strips.shape[1], TILE_SIZE):
            for offset in range(0, strips.shape[2], LANE_COUNT):
                store_rows(strips[strip], column, offset, restore_tile(load_window(tiles[:, tile], 0, offset)))
            tile += 1


@jit
def get_next_range(array: np.ndarray, i: int, j: int, lead: int) -> tuple[np.int64, int]:
    """Divide `array` into 12 x 12 parts, and return the address and the byte count of the `lead`th after (i, j)."""
    byte_count = array.strides[0] // POINT_COUNT
    return np.int64(array.ctypes.data) + (i * POINT_COUNT + j + lead) % POINT_COUNT**2 * byte_count, byte_count


@jit
def multiply_frequency(operands: Operands, workspace: Workspace, i: int, strip_count: int) -> None:
    """Process vertical frequency `i` of a block of `strip_count` strips."""
    tile_count = strip_count * -(-operands.inputs.shape[2] // TILE_SIZE)
    input_tiles = workspace.input_tiles[:, :tile_count]
    output_tiles = workspace.output_tiles[:, :tile_count]
    transform_windows(workspace.input_strips[i, :strip_count], input_tiles)
    if len(operands.layer_inputs):
        transform_tiles(workspace.layer_strips[i, :strip_count], output_tiles)
        for j in range(POINT_COUNT):
            ranges = (
                get_next_range(workspace.kernel_grad, i, j, 1),
                get_next_range(workspace.layer_strips, i, j, POINT_COUNT),
            )
            add_transposed_product(input_tiles[j], output_tiles[j], workspace.kernel_grad[i, j], ranges)
    if len(operands.outputs):
        for j in range(POINT_COUNT):
            ranges = (
                get_next_range(operands.kernels, i, j, 1),
                get_next_range(workspace.output_strips, i, j, POINT_COUNT),
            )
            store_product(input_tiles[j], operands.kernels[i, j], output_tiles[j], ranges)
        restore_tiles(output_tiles, workspace.output_strips[i, :strip_count])


@jit
def convolve_shard(operands: Operands, workspaces: Workspace, shard: int) -> None:
    """Process one of equal parts of the strips, with the workspace of index `shard`."""
    workspace = Workspace(
        workspaces.input_strips[shard],
        workspaces.output_strips[shard],
        workspaces.layer_strips[shard],
        workspaces.input_tiles[shard],
        workspaces.output_tiles[shard],
        workspaces.kernel_grad[shard],
        workspaces.input_sums[shard],
    )
    shard_count, _, block_size, _, _ = workspaces.input_strips.shape
    strips_per_image = -(-operands.inputs.shape[1] // TILE_SIZE)
    total_count = len(operands.inputs) * strips_per_image
    stop = total_count * (shard + 1) // shard_count
    for start in range(total_count * shard // shard_count, stop, block_size):
        strip_count = min(block_size, stop - start)
        for strip in range(strip_count):
            image, index = divmod(start + strip, strips_per_image)
            transform_strip(operands, workspace, strip, image, index * TILE_SIZE)
        for i in range(POINT_COUNT):
            multiply_frequency(operands, workspace, i, strip_count)
        for strip in range(strip_count if len(operands.outputs) else 0):
            image, index = divmod(start + strip, strips_per_image)
            restore_strip(operands, workspace, strip, image, index * TILE_SIZE)
    fence_stores()


def convolve_serially(operands: Operands, workspaces: Workspace) -> None:
    convolve_shard(operands, workspaces, 0)


def convolve_in_parallel(operands: Operands, workspaces: Workspace) -> None:
    for shard in numba.prange(len(workspaces.input_strips)):  # type: ignore[attr-defined]
        convolve_shard(operands, workspaces, np.int64(shard))


def make_workspaces(operands: Operands, thread_count: int, sums_inputs: bool) -> Workspace:
    image_count, height, width, input_channels = operands.inputs.shape
    output_channels = operands.kernels.shape[-1]
    tiles_per_strip = -(-width // TILE_SIZE)
    block_size = max(1, BLOCK_TILE_COUNT // tiles_per_strip)
    shard_count = min(thread_count, image_count * -(-height // TILE_SIZE))
    tile_count = block_size * tiles_per_strip | 1  # an odd stride spreads the 12 frequencies over the cache's sets

    def allocate(*shape: int) -> np.ndarray:
        return torch.empty(shard_count, *shape, dtype=torch.float32, device="cpu").numpy()  # aligned to 64 bytes

    input_strips = allocate(POINT_COUNT, block_size, width, input_channels)
    output_shape = POINT_COUNT, block_size, width, output_channels
    has_kernel_grad = len(operands.layer_inputs) > 0
    workspaces = Workspace(
        input_strips=input_strips,
        output_strips=input_strips if input_channels == output_channels else allocate(*output_shape),
        layer_strips=allocate(POINT_COUNT * has_kernel_grad, *output_shape[1:]),
        input_tiles=allocate(POINT_COUNT, tile_count, input_channels),
        output_tiles=allocate(POINT_COUNT, tile_count, output_channels),
        kernel_grad=allocate(POINT_COUNT * has_kernel_grad, *operands.kernels.shape[1:]),
        input_sums=allocate(int(sums_inputs), width, input_channels),
    )
    workspaces.kernel_grad.fill(0)
    workspaces.input_sums.fill(0)
    return workspaces


ENTRY_POINTS: dict[bool, Any] = {}


def convolve(operands: Operands, sums_inputs: bool = False) -> Workspace:
    """Run on torch's number of threads, and return the workspaces, which hold each thread's part of the sums.

    numba's OpenMP threads are torch's own. Another pool would compete with those, which spin between operations.
    """
    thread_count = torch.get_num_threads()
    workspaces = make_workspaces(operands, thread_count, sums_inputs)
    is_parallel = len(workspaces.input_strips) > 1  # a forked process can use one thread, but not OpenMP
    if is_parallel not in ENTRY_POINTS:
        function = convolve_in_parallel if is_parallel else convolve_serially
        notice = "Compiling the convolution: about 10 seconds"
        ENTRY_POINTS[is_parallel] = compile_cached(function, (operands, workspaces), SOURCES, notice, is_parallel)
        torch.set_num_threads(thread_count)  # numba changes OpenMP's setting when it starts its threads
    if is_parallel:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    ENTRY_POINTS[is_parallel](operands, workspaces)
    return workspaces
