"""`Conv2d` and `Sequential`, which compute the functions of torch's classes by the fastest available algorithm."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from crafter_kernels import winograd
from crafter_kernels.patches import extract_patches
from crafter_kernels.vectors import LANE_COUNT
from crafter_kernels.winograd import KERNEL_SIZE, PADDING, POINT_COUNT

Algorithm = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
# Below any of these, torch's direct convolution is as fast.
MIN_IMAGE_SIZE = 8
MIN_PIXEL_COUNT = 2048  # of a batch
MIN_CHANNEL_COUNT = 16
NO_IMAGES = np.empty((0, 0, 0, 0), np.float32)
NO_BIAS = np.empty((0, 0, 0), np.float32)


@functools.cache
def get_kernel_transform() -> Tensor:
    matrix = np.kron(winograd.KERNEL_MATRIX, winograd.KERNEL_MATRIX)
    with torch.inference_mode(False):
        return torch.from_numpy(matrix.astype(np.float32))  # [144, 25]


def transform_kernels(weight: Tensor) -> np.ndarray:
    """Transform `weight` [O, I, 5, 5] to [12, 12, I, O]."""
    kernels = get_kernel_transform() @ weight.permute(2, 3, 1, 0).reshape(KERNEL_SIZE**2, -1)
    return kernels.view(POINT_COUNT, POINT_COUNT, weight.shape[1], -1).numpy()


def to_array(images: Tensor) -> np.ndarray:
    """Return `images` [N, C, H, W] as [N, H, W, C]. This is a view if they are channels-last."""
    return images.detach().permute(0, 2, 3, 1).contiguous().numpy()


def allocate_images(like: Tensor, channel_count: int) -> Tensor:
    count, _, height, width = like.shape
    strides = height * width * channel_count, 1, width * channel_count, channel_count
    return like.new_empty_strided((count, channel_count, height, width), strides)


class WinogradFunction(torch.autograd.Function):
    """It saves only what nn.Conv2d and nn.ReLU save. Channel counts are multiples of LANE_COUNT."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, applies_relu: bool) -> Tensor:
        outputs = allocate_images(inputs, len(weight))
        operands = winograd.Operands(
            inputs=to_array(inputs),
            kernels=transform_kernels(weight),
            bias=NO_BIAS if bias is None else bias.repeat(1, inputs.shape[3], 1).numpy(),
            outputs=to_array(outputs),
            applies_relu=applies_relu,
            relu_outputs=NO_IMAGES,
            layer_inputs=NO_IMAGES,
        )
        winograd.convolve(operands)
        context.save_for_backward(inputs, weight, outputs if applies_relu else None)
        return outputs

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        """The inputs' gradient is a convolution with the flipped kernels, and the weight's reuses its tiles."""
        inputs, weight, relu_outputs = context.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad, _ = context.needs_input_grad
        if torch.is_grad_enabled() or not is_plain_tensor(output_grad):  # create_graph, or batched gradients
            output_grad = output_grad if relu_outputs is None else output_grad * (relu_outputs > 0)
            geometry = [1, 1], [PADDING, PADDING], [1, 1], False, [0, 0], 1
            grads = torch.ops.aten.convolution_backward(
                output_grad, inputs, weight, [len(weight)], *geometry, context.needs_input_grad[:3]
            )
            return *grads, None
        input_grad = allocate_images(inputs, inputs.shape[1]) if needs_input_grad else None
        operands = winograd.Operands(
            inputs=to_array(output_grad),
            kernels=transform_kernels(weight.flip(2, 3).transpose(0, 1)),
            bias=NO_BIAS,
            outputs=NO_IMAGES if input_grad is None else to_array(input_grad),
            applies_relu=False,
            relu_outputs=NO_IMAGES if relu_outputs is None else to_array(relu_outputs),
            layer_inputs=to_array(inputs) if needs_weight_grad else NO_IMAGES,
        )
        sums = winograd.convolve(operands, sums_inputs=needs_bias_grad)
        weight_grad = None
        if needs_weight_grad:
            kernel_grad = torch.from_numpy(sums.kernel_grad).view(-1, POINT_COUNT**2, weight.shape[:2].numel())
            flipped_grad = (get_kernel_transform().T @ kernel_grad.sum(0)).view(*weight.shape[2:], *weight.shape[:2])
            weight_grad = flipped_grad.flip(0, 1).permute(2, 3, 0, 1)
        bias_grad = torch.from_numpy(sums.input_sums).sum((0, 1, 2)) if needs_bias_grad else None
        return input_grad, weight_grad, bias_grad, None


def is_plain_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is float32 data in main memory, and not a wrapper of torch.func or a subclass."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.device.type, tensor.dtype, tensor.layout) == ("cpu", torch.float32, torch.strided)
        and torch._C._has_storage(tensor)  # type: ignore[attr-defined]
        and forward_ad.unpack_dual(tensor).tangent is None
    )


def pad_channels(tensor: Tensor, multiple: int) -> Tensor:
    """Append zeros to axis 1 of `tensor` up to a multiple of `multiple`."""
    count = -tensor.shape[1] % multiple
    return functional.pad(tensor, (0, 0, 0, 0, 0, count)) if count else tensor


def needs_alignment(inputs: Tensor) -> bool:
    """Tensor cores need a multiple of 8 input channels."""
    return inputs.is_cuda and inputs.dim() == 4


def convolve_by_winograd(inputs: Tensor, weight: Tensor, bias: Tensor | None, applies_relu: bool) -> Tensor:
    channel_count = len(weight)
    if padding := -channel_count % LANE_COUNT:
        weight = functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding))
        bias = None if bias is None else functional.pad(bias, (0, padding))
    inputs = pad_channels(inputs, LANE_COUNT)
    outputs = WinogradFunction.apply(inputs, pad_channels(weight, LANE_COUNT), bias, applies_relu)
    return outputs[:, :channel_count] if padding else outputs


def convolve_patches(inputs: Tensor, weight: Tensor, bias: Tensor | None, applies_relu: bool) -> Tensor:
    """Compute a convolution whose stride is its kernel size as one matrix product."""
    size = weight.shape[2]
    patches = extract_patches(inputs.permute(0, 2, 3, 1), size, size)
    outputs = functional.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)
    return outputs.relu() if applies_relu else outputs


class Conv2d(nn.Conv2d):
    """An nn.Conv2d that is faster for two kinds of float32 convolution on a CPU. Everything else goes to torch.

    A size-preserving 5x5 convolution uses Winograd's algorithm, with a relative error of 1e-4, a third of TF32's.
    One whose stride is its kernel size is a matrix product.
    """

    def is_eager_cpu_call(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Return whether the call is a valid, ungrouped convolution of a batch, which nothing traces or casts."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
            return False
        return (
            all(is_plain_tensor(tensor) for tensor in (inputs, weight, bias) if tensor is not None)
            and not torch._C._are_functorch_transforms_active()
            and (self.dilation, self.groups, self.padding_mode) == ((1, 1), 1, "zeros")
            and inputs.dim() == 4
            and inputs.shape[1] == weight.shape[1]
            and (bias is None or bias.shape == (len(weight),))
            and min(inputs.shape[2:]) >= max(MIN_IMAGE_SIZE, *weight.shape[2:])
            and inputs.numel() >= MIN_PIXEL_COUNT * inputs.shape[1]
            and min(weight.shape[:2]) >= MIN_CHANNEL_COUNT
        )

    def select_algorithm(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Algorithm | None:
        """Return the algorithm for this call, or None for torch's."""
        if not self.is_eager_cpu_call(inputs, weight, bias):
            return None
        size = weight.shape[2]
        geometry = weight.shape[3], self.stride, self.padding
        if size == KERNEL_SIZE and geometry in ((size, (1, 1), "same"), (size, (1, 1), (PADDING, PADDING))):
            return convolve_by_winograd
        return convolve_patches if size > 1 and geometry == (size, (size, size), (0, 0)) else None

    def forward(self, input: Tensor, applies_relu: bool = False) -> Tensor:
        weight = self.weight
        bias = self.bias
        if convolve := self.select_algorithm(input, weight, bias):
            is_channels_last = any(tensor.stride(1) < tensor.stride(3) for tensor in (input, weight))  # as in torch
            memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
            return convolve(input, weight, bias, applies_relu).contiguous(memory_format=memory_format)
        if needs_alignment(input) and self.groups == 1 and input.shape[1] == weight.shape[1]:
            input = pad_channels(input, 8)
            weight = pad_channels(weight, 8)
        outputs = self._conv_forward(input, weight, bias)
        return outputs.relu_() if applies_relu else outputs


def has_hooks(module: nn.Module) -> bool:
    names = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return any(getattr(module, name) or getattr(nn.modules.module, f"_global{name}") for name in names)


class Sequential(nn.Sequential):
    """An nn.Sequential that computes a `Conv2d` and the nn.ReLU after it in one pass over memory.

    Subclasses of the two, modules with hooks, and all other modules are called as usual.
    """

    def forward(self, input: Any) -> Any:
        modules = list(self)
        while modules:
            pair = modules[:2]
            is_fusable = [type(module) for module in pair] == [Conv2d, nn.ReLU]
            if is_fusable and not torch.compiler.is_compiling() and not any(map(has_hooks, pair)):
                input = modules[0](input, applies_relu=True)
                del modules[:2]
            else:
                input = modules.pop(0)(input)
        return input
