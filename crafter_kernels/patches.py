"""Cutting channels-last images into flat patches."""

from typing import Any

import torch
from torch import Tensor


def view_patches(images: Tensor, size: int, stride: int) -> Tensor:
    """Return a view of `images` [B, H, W, C] as [B, rows, columns, size, size, C]."""
    return images.unfold(1, size, stride).unfold(2, size, stride).permute(0, 1, 2, 4, 5, 3)


class AdjacentPatchesFunction(torch.autograd.Function):
    """Its backward pass is one copy. That of `unfold` is two slow ones, each into a tensor of zeros."""

    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, size: int) -> Tensor:
        return view_patches(images, size, size).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        context.image_shape = inputs[0].shape
        context.size = inputs[1]

    @staticmethod
    def backward(context: Any, patch_grad: Tensor) -> tuple[Tensor, None]:
        _, row_count, column_count, size, _, _ = patch_grad.shape
        image_grad = patch_grad.new_empty(context.image_shape)
        image_grad[:, row_count * size :] = 0
        image_grad[:, :, column_count * size :] = 0
        covered_grad = image_grad.narrow(1, 0, row_count * size).narrow(2, 0, column_count * size)
        covered_grad.view(len(image_grad), row_count, size, column_count, size, -1).copy_(patch_grad.transpose(2, 3))
        return image_grad, None

    @staticmethod
    def jvp(context: Any, image_tangent: Tensor, _: None) -> Tensor:
        return AdjacentPatchesFunction.forward(image_tangent, context.size)


def extract_patches(images: Tensor, size: int, stride: int) -> Tensor:
    """Return the patches of `images` [B, H, W, C] as [B, rows, columns, size * size * C]."""
    if size == stride and images.is_cpu and not torch.compiler.is_compiling():
        return AdjacentPatchesFunction.apply(images, size).flatten(3)
    return view_patches(images, size, stride).flatten(3)
