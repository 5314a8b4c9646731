"""Each network alone, in a new process, so that none inherits another's memory or allocator."""

import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, conv_flop_count

from nnunetv2_slender.architectures import BoTUNet, CMRUNet, MedNeXt, accelerate, self_attention
from nnunetv2_slender.architectures.fast import allocator, winograd
from nnunetv2_slender.losses import contour_loss
from timing import header, row

CLASSES = 5
CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


def plain_attention(qkv: Tensor, mask: Tensor | None, offsets: Tensor, places: Tensor, heads: int) -> Tensor:
    """Eq. 4 as it is written, with its logits in memory."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    r = torch.einsum("ipd,jp->ijd", offsets, places.float())
    logits = (q @ k.mT + torch.einsum("whid,ijd->whij", q, r)) / math.sqrt(q.shape[-1])
    logits = logits if mask is None else logits.masked_fill(~mask, -math.inf)
    return (logits.softmax(dim=3) @ v).transpose(1, 2).flatten(2)


def plain_bot(**plan: Any) -> nn.Module:
    self_attention._attend = plain_attention  # for this process, which times no other network
    return BoTUNet(**plan)


NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "Stock U-Net": PlainConvUNet,
    "Baseline": lambda **plan: accelerate(PlainConvUNet(**plan)),
    "CMR": lambda **plan: accelerate(CMRUNet(**plan)),
    "CMR, checkpointed": lambda **plan: accelerate(CMRUNet(**plan, gradient_checkpointing=True)),
    "MedNeXt": lambda **plan: accelerate(MedNeXt(**plan)),
    "BoT": lambda **plan: accelerate(BoTUNet(**plan)),
    "BoT, plainly written": plain_bot,
}
PLAIN = ("Stock U-Net", "BoT, plainly written")


@dataclass(frozen=True)
class Input:
    batch: int
    patch: tuple[int, ...]
    on_cpu: tuple[str, ...] = tuple(NETWORKS)

    def plan(self) -> dict[str, Any]:
        """As nnU-Net plans it: each axis is halved down to a size of 4 to 7."""
        halvings = [n.bit_length() - 3 for n in self.patch]
        flat, stages = len(self.patch) == 2, max(halvings) + 1
        return {
            "input_channels": 1,
            "n_stages": stages,
            "features_per_stage": [min(32 * 2**stage, 512 if flat else 320) for stage in range(stages)],
            "conv_op": nn.Conv2d if flat else nn.Conv3d,
            "kernel_sizes": 3,
            "strides": [[2 if 0 < stage <= most else 1 for most in halvings] for stage in range(stages)],
            "n_conv_per_stage": 2,
            "num_classes": CLASSES,
            "n_conv_per_stage_decoder": 2,
            "conv_bias": True,
            "norm_op": nn.InstanceNorm2d if flat else nn.InstanceNorm3d,
            "norm_op_kwargs": {"affine": True},
            "nonlin": nn.LeakyReLU,
            "nonlin_kwargs": {"inplace": True},
        }


KIPA22 = Input(2, (160, 128, 112), ("Stock U-Net", "CMR", "CMR, checkpointed"))
INPUTS = [Input(4, (128, 128)), Input(2, (512, 512)), Input(2, (32, 32, 32)), Input(2, (64, 64, 64)), KIPA22]


def seconds(work: Callable[[], object], budget: float) -> float:
    """The fastest run within the budget, and of three at least. Two do if they take a minute."""
    times: list[float] = []
    while sum(times) < budget or len(times) < (2 if sum(times) > 60 and not CUDA else 3):
        start = time.perf_counter()
        work()
        if CUDA:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def step(network: nn.Module, x: Tensor) -> None:
    network.zero_grad()
    with torch.autocast("cuda", enabled=CUDA):
        loss = network(x).square().mean()
    loss.backward()


@torch.inference_mode()
def predict(network: nn.Module, x: Tensor) -> None:
    with torch.autocast("cuda", enabled=CUDA):
        network(x[:1])


def peak_bytes() -> int:
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def flops_of_a_tile(network: nn.Module, x: Tensor) -> int:
    def of_onednn(x: Any, weight: Any, *_: Any, out_shape: Any) -> int:
        return conv_flop_count(x, weight, out_shape)

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.mkldnn_convolution: of_onednn})
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        network(x[:1])
    return counter.get_total_flops()


def prepared(name: str, size: Input) -> tuple[nn.Module, Tensor]:
    torch.backends.cudnn.benchmark = True  # as nnU-Net sets it
    return NETWORKS[name](**size.plan()).to(DEVICE), torch.randn(size.batch, 1, *size.patch, device=DEVICE)


def measure_step(name: str, size: Input) -> tuple[float, int]:
    """Its seconds and its peak bytes."""
    if not CUDA and name not in PLAIN:
        allocator.ask_for_huge_pages()  # as our trainers do
    idle = peak_bytes()
    network, x = prepared(name, size)
    # nnU-Net compiles only for training, and only on CUDA.
    return seconds(partial(step, torch.compile(network) if CUDA else network, x), 5), peak_bytes() - idle


def measure_tile(name: str, size: Input) -> tuple[float, int, int, int]:
    """Its seconds, the parameters, and its FLOPs without and with Winograd's method."""
    network, x = prepared(name, size)
    time_taken, done = seconds(partial(predict, network.eval(), x), 3), flops_of_a_tile(network, x)
    with mock.patch.object(winograd, "pays", return_value=False):
        usual = done if name in PLAIN else flops_of_a_tile(network, x)
    return time_taken, sum(p.numel() for p in network.parameters()), usual, done


def measure_contour(size: Input) -> float:
    if not CUDA:
        allocator.ask_for_huge_pages()
    probabilities = torch.rand(size.batch, CLASSES - 1, *size.patch, device=DEVICE, requires_grad=True)
    target = probabilities > 0.5
    return seconds(lambda: contour_loss(probabilities, target).backward(), 2)


def best_flops_per_second() -> float:
    """Of one dense convolution that has nothing to wait for."""
    conv = nn.Conv2d(128, 128, 5, padding=2).to(DEVICE, memory_format=torch.channels_last)
    x = torch.randn(1, 128, *[1024 if CUDA else 96] * 2, device=DEVICE)
    return flops_of_a_tile(conv, x) / seconds(partial(predict, accelerate(nn.Sequential(conv)), x), 3)


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    best = alone(best_flops_per_second)
    header("Input", "Network", "Step", "Tile", "Peak memory", "Parameters", "GFLOPs", "Floor")
    for size in INPUTS:
        steps = {}
        title, stock = f"{size.batch} of {'x'.join(map(str, size.patch))}", None
        for name in NETWORKS if CUDA else size.on_cpu:
            try:
                if name != "CMR, checkpointed":  # which predicts as the row above it does
                    tile, parameters, usual, done = alone(measure_tile, name, size)
                steps[name], memory = alone(measure_step, name, size)
            except torch.cuda.OutOfMemoryError, BrokenProcessPool:
                row("", name, "out of memory", *[""] * 5)
                continue
            own = (steps[name], tile)
            first, stock = stock is None, stock or own
            times = [f"{own[i]:.3g} s" + ("" if first else f", {stock[i] / own[i]:.2f}x") for i in (0, 1)]
            sizes = (f"{memory / 1e9:.1f} GB", f"{parameters / 1e6:.1f} M")
            flops = ", ".join(dict.fromkeys(f"{count / 1e9:.0f}" for count in (usual, done)))
            row(title * first, name, *times, *sizes, flops, f"{done / best / tile:.0%}")
    print(f"\nThe floor is the tile's arithmetic at {best / 1e9:.0f} GFLOPS, as a share of its time.")
    contour = alone(measure_contour, KIPA22)
    share = contour / steps.get("CMR", steps["CMR, checkpointed"])
    print(f"On the last input, the contour loss takes {contour:.3g} s: {share:.1%} of CMR's step.")
