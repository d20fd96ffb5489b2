"""A dense layer for a few long inputs."""

import torch
from torch import Tensor, nn

MIN_FEATURE_COUNT = 16_384


class Linear(nn.Linear):
    """An nn.Linear that computes the transposed product on a CPU, for which MKL does not copy the large weight."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.dim() != 2 or self.in_features < MIN_FEATURE_COUNT or self.bias is None:
            return super().forward(input)
        return torch.addmm(self.bias[:, None], self.weight, input.T).T.contiguous()
