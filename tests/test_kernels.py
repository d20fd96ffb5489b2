"""crafter_kernels against torch's own modules in float64."""

import copy
import multiprocessing
import random

import pytest
import torch
from torch import nn

import ppo_ca
from crafter_kernels import convolution
from crafter_ood_env import CrafterVectorEnv, kernels

WINOGRAD_TOLERANCE = 3e-4  # TF32's error
FLOAT32_TOLERANCE = 5e-6


@pytest.fixture(autouse=True)
def reset_torch():
    torch.manual_seed(0)
    yield
    torch.set_num_threads(1)


def make_reference(module):
    reference = copy.deepcopy(module).double()
    for layer in reference.modules():
        if type(layer) in (kernels.Conv2d, kernels.Linear, kernels.Sequential):
            layer.__class__ = type(layer).__base__
    return reference


def compute_results(module, inputs):
    """Return the outputs, and the gradients of a fixed random projection of them."""
    outputs = module(inputs)
    output_grad = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs)
    leaves = [tensor for tensor in (inputs, *module.parameters()) if tensor.requires_grad]
    return [outputs.detach(), *(torch.autograd.grad(outputs, leaves, output_grad) if leaves else ())]


def assert_small_errors(actual_results, expected_results, tolerance):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_matches_reference(module, inputs, tolerance=WINOGRAD_TOLERANCE):
    actual = compute_results(module, inputs)
    expected = compute_results(make_reference(module), inputs.detach().double().requires_grad_(inputs.requires_grad))
    assert_small_errors(actual, expected, tolerance)
    return actual


def get_algorithm(layer, inputs):
    return layer.select_algorithm(inputs, layer.weight, layer.bias)


def make_layer_and_inputs(**keywords):
    layer = kernels.Conv2d(**{"in_channels": 16, "out_channels": 16, "kernel_size": 5, "padding": 2} | keywords)
    return layer, torch.randn(2, layer.in_channels, 32, 36, requires_grad=True)


def make_frames(count):
    frames, _ = CrafterVectorEnv(count, image_size=72, variant_probs=0.25).reset(seed=0)
    return torch.from_numpy(frames)


@pytest.mark.parametrize("seed", range(24))
def test_winograd_matches_reference_on_random_shapes(seed):
    rng = random.Random(seed)
    torch.set_num_threads(rng.choice([1, 2, 3, 7]))
    input_channels, output_channels = rng.choices([16, 17, 32, 40, 64, 128], [3, 2, 2, 2, 3, 1], k=2)
    height, width = rng.sample([8, 9, 15, 16, 23, 33, 50, 72], 2) if seed else (8, 450)  # wider than a block
    count = -(-convolution.MIN_PIXEL_COUNT // (height * width)) + rng.randrange(2)
    layer = kernels.Conv2d(input_channels, output_channels, 5, padding=rng.choice([2, "same"]), bias=rng.random() < 0.7)
    memory_format = rng.choice([torch.channels_last, torch.contiguous_format])
    inputs = torch.randn(count, input_channels, height, width).to(memory_format=memory_format)
    for tensor in inputs, *layer.parameters():
        tensor.requires_grad_(rng.random() < 0.75)
    assert get_algorithm(layer, inputs) is convolution.convolve_by_winograd
    outputs, *_ = assert_matches_reference(layer, inputs)
    assert outputs.is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_paper_trunk_matches_reference_on_real_frames(thread_count):
    torch.set_num_threads(thread_count)
    layers = ppo_ca.Trunk(ppo_ca.Args(device="cpu")).convolutions
    for layer in layers[::2]:  # with zero biases, black regions lie exactly on ReLU's kink
        nn.init.normal_(layer.bias, std=0.01)
    pixels = make_frames(1).permute(0, 3, 1, 2) / 255
    features = layers[:2](pixels).detach().requires_grad_()
    assert get_algorithm(layers[2], features) is convolution.convolve_by_winograd
    assert_matches_reference(layers[2], features)
    # A ReLU input within the rounding error of zero changes sign, and with it a whole term of the gradient.
    assert_matches_reference(layers, pixels, tolerance=0.03)


@pytest.mark.parametrize("channel_count", [16, 20])
@pytest.mark.parametrize("keywords", [{}, {"kernel_size": 4, "stride": 4, "padding": 0}, {"kernel_size": 3}], ids=str)
def test_fused_relu_equals_separate_relu(keywords, channel_count):
    layer, inputs = make_layer_and_inputs(out_channels=channel_count, **keywords)
    layers = layer, nn.ReLU(inplace=True), nn.Hardtanh(inplace=False)
    expected = compute_results(nn.Sequential(*layers), inputs)
    assert_small_errors(compute_results(kernels.Sequential(*layers), inputs), expected, FLOAT32_TOLERANCE)


@pytest.mark.parametrize("modules", [[nn.BatchNorm2d(16), nn.Tanh()], [nn.ELU(inplace=True)]], ids=["norm", "in-place"])
def test_modules_between_the_layers_take_effect(modules):
    first, inputs = make_layer_and_inputs(bias=False)
    assert_matches_reference(kernels.Sequential(first, *modules, make_layer_and_inputs()[0]), inputs, 1e-3)


@pytest.mark.parametrize("index", [0, 1])
def test_hooks_see_the_values_between_the_layers(index):
    layer, inputs = make_layer_and_inputs()
    layers = kernels.Sequential(layer, nn.ReLU())
    minimums = []
    layers[index].register_forward_hook(lambda _, __, outputs: minimums.append(outputs.min().sign().item()))
    layers(inputs)
    assert minimums == [index - 1]


@pytest.mark.parametrize(
    "keywords",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (5, 3)},
        {"padding": 1},
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2, "in_channels": 32},
        {"padding_mode": "reflect"},
        {"in_channels": 3},
        {"dtype": torch.float64},
    ],
    ids=str,
)
def test_other_convolutions_are_exactly_those_of_torch(keywords):
    layer, inputs = make_layer_and_inputs(**keywords)
    inputs = inputs.to(layer.weight)
    reference = make_reference(layer).to(layer.weight)
    assert layer.state_dict().keys() == reference.state_dict().keys() == {"weight", "bias"}
    assert_small_errors(compute_results(layer, inputs), compute_results(reference, inputs), 0)


@pytest.mark.parametrize("shape", [(16, 64, 64), (0, 16, 64, 64), (1, 16, 3, 3)], ids=str)
def test_unbatched_empty_and_small_inputs(shape):
    assert_matches_reference(make_layer_and_inputs()[0], torch.randn(shape), FLOAT32_TOLERANCE)


def test_wrong_channel_count_gets_the_error_of_torch():
    with pytest.raises(RuntimeError, match="to have 20 channels, but got 32"):
        make_layer_and_inputs(in_channels=20)[0](torch.randn(1, 32, 64, 64))


def compute_penalty_gradient(module, inputs):
    (input_grad,) = torch.autograd.grad(module(inputs).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(input_grad.square().sum(), list(module.parameters()))


def compute_batched_gradient(module, inputs):
    outputs = module(inputs)
    return torch.autograd.grad(outputs, inputs, torch.stack([outputs, -outputs]).detach(), is_grads_batched=True)


def compute_forward_gradient(module, inputs):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(module(torch.autograd.forward_ad.make_dual(inputs, inputs.sin())))


@pytest.mark.parametrize(
    "function",
    [
        compute_penalty_gradient,
        compute_batched_gradient,
        compute_forward_gradient,
        lambda module, inputs: [torch.func.vmap(module)(inputs[None])],
        lambda module, inputs: [torch.func.grad(lambda x: module(x).square().sum())(inputs)],
        lambda module, inputs: [torch.compile(module, backend="eager", fullgraph=True)(inputs)],
        lambda module, inputs: [torch.inference_mode()(module)(inputs)],
    ],
    ids=["create_graph", "batched", "forward", "vmap", "func.grad", "compile", "inference"],
)
def test_transformations_of_torch(function):
    layer, inputs = make_layer_and_inputs()
    module = kernels.Sequential(layer, nn.ReLU(), kernels.Conv2d(16, 16, 4, 4))
    expected = function(make_reference(module), inputs.double())
    assert_small_errors(function(module, inputs), expected, 0.02)


def test_autocast_applies():
    layer, inputs = make_layer_and_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(inputs).dtype == torch.bfloat16


def test_thread_count_changes_no_output_and_is_kept():
    layer, inputs = make_layer_and_inputs()
    expected = layer(inputs)
    torch.set_num_threads(5)
    assert torch.equal(layer(inputs), expected)
    assert torch.get_num_threads() == 5


def test_forked_process_convolves_on_one_thread():
    layer, inputs = make_layer_and_inputs()
    torch.set_num_threads(2)
    layer(inputs)
    torch.set_num_threads(1)
    process = multiprocessing.get_context("fork").Process(target=layer, args=[inputs], daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_channel_alignment_for_tensor_cores_changes_nothing(monkeypatch):
    monkeypatch.setattr(convolution, "needs_alignment", lambda _: True)
    layer, inputs = make_layer_and_inputs(in_channels=3)
    outputs, *_ = assert_matches_reference(layer.to(memory_format=torch.channels_last), inputs, FLOAT32_TOLERANCE)
    assert outputs.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [2, 5, 8])
def test_patch_convolution_matches_reference(size):
    layer, inputs = make_layer_and_inputs(kernel_size=size, stride=size, padding=0)
    assert get_algorithm(layer, inputs) is convolution.convolve_patches
    assert_matches_reference(layer, inputs, FLOAT32_TOLERANCE)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 3), (4, 4), (4, 2), (2, 3), (8, 8)])
def test_patches_match_unfold(size, stride):
    images = torch.randn(2, 8, 11, 3, dtype=torch.float64, requires_grad=True)
    columns = nn.functional.unfold(images.permute(0, 3, 1, 2), size, stride=stride)
    expected = columns.unflatten(1, (3, -1)).permute(0, 3, 2, 1).flatten(2)
    assert torch.equal(kernels.extract_patches(images, size, stride).flatten(1, 2), expected)
    assert torch.autograd.gradcheck(kernels.extract_patches, (images, size, stride), fast_mode=True)


@pytest.mark.parametrize("shape", [(5,), (2, 3)])
def test_linear_matches_reference(shape):
    layer = kernels.Linear(20_000, 7)
    assert_matches_reference(layer, torch.randn(*shape, 20_000, requires_grad=True), FLOAT32_TOLERANCE)
