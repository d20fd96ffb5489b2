"""--compile and --cuda-graphs. `args` is a script's `Args`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crafter_engine.settings import InputError


def compile_function(function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    if not args.compile:
        return function
    # "reduce-overhead" records guarded CUDA graphs of its own, which cannot be nested in wrap_cuda_graph's.
    return torch.compile(function, dynamic=False, mode="default" if args.cuda_graphs else "reduce-overhead")


def wrap_cuda_graph(function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    """With --cuda-graphs, replay `function` as one graph per input shape. The next call overwrites the outputs."""
    if not args.cuda_graphs:
        return function
    graphs: dict[tuple, tuple] = {}
    stream = torch.cuda.Stream(args.device)

    def call_graph(*inputs: Tensor) -> Any:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in graphs:
            graph, static_inputs, static_outputs = graphs[shapes]
            for static_input, tensor in zip(static_inputs, inputs, strict=True):
                static_input.copy_(tensor, non_blocking=True)
            graph.replay()
            return static_outputs
        static_inputs = [tensor.clone() for tensor in inputs]
        torch.cuda.synchronize(args.device)
        with torch.cuda.stream(stream):
            outputs = function(*static_inputs)  # the warm-up is the real first call: capture executes no kernel
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=stream):
                graphs[shapes] = graph, static_inputs, function(*static_inputs)
        except RuntimeError as error:
            raise InputError(f"capture failed; run without --cuda-graphs: {error.__context__ or error}") from error
        return outputs

    return call_graph
