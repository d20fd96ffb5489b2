"""CUDA graph semantics on a CPU, for testing `wrap_cuda_graph` and the functions that it wraps without a GPU.

Capture records operators with their tensors and Python scalars, and mutates nothing. Replay reruns them on the same
tensors.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_DEPENDENT_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def depends_on_host(operator, args):
    if operator is torch.ops.aten.index.Tensor:  # tagged for its boolean masks; integer indices are static
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(HOST_DEPENDENT_TAGS & set(operator.tags))


class FakeGraph(TorchDispatchMode):
    replay_count = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if depends_on_host(operator, args):
            raise RuntimeError(f"{operator} synchronizes with the host or draws random numbers during capture")
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if operator._schema.is_mutable and not is_view:
            self.calls.append((operator, args, kwargs, None))
            return args[0] if operator._schema.returns else None
        outputs = operator(*args, **kwargs)
        if not is_view:
            self.calls.append((operator, args, kwargs, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        FakeGraph.replay_count += 1
        for operator, args, kwargs, outputs in self.calls:
            results = operator(*args, **kwargs)
            if outputs is not None:
                for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if output is not None:
                        output.copy_(result)


def patch_cuda_graphs():
    """Return a context manager in which the graph and stream functions of `torch.cuda` work on CPU tensors."""
    return mock.patch.multiple(
        torch.cuda,
        CUDAGraph=FakeGraph,
        graph=lambda graph, stream: graph,
        Stream=mock.Mock(),
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=mock.Mock(),
    )
