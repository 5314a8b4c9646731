"""Looking inside a network, tile by tile: Grad-CAM, and the CMR attention's weight for each axis."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor, nn
from torch.nn import functional

from nnunetv2_slender.architectures import MultiDirectionalAttention
from nnunetv2_slender.errors import SlenderError, format_list


class Probe:
    """On the tiles of nnU-Net's predictor, without mirroring. Maps have the axes of the preprocessed data."""

    def __init__(self, nnunet: Any, layer: str | None):
        self.nnunet = nnunet
        network = getattr(nnunet.network, "_orig_mod", nnunet.network)
        self.network = network.to(nnunet.device).eval().requires_grad_(False)
        self.layer = layer or _usual_layer(network)
        if self.layer not in dict(network.named_modules()):
            raise SlenderError(
                f"There is no layer {self.layer!r}. Choose, say, from: {format_list(_stages(network))}."
            )
        self._features: Any = None
        self._attention: dict[int, Tensor] = {}

    def maps(self, data: Tensor, channels: Mapping[str, int]) -> tuple[dict[str, Tensor], dict[int, Tensor]]:
        """Grad-CAM of each of these output channels, from 0 to 1, and the attention of each axis.

        Grad-CAM (Selvaraju et al. 2017) is ``relu(Σ_k w_k · A_k)`` over the layer's features. Here ``w_k`` is
        the summed gradient, over the whole image, of the class's logits where it is predicted.
        """
        patch = self.nnunet.configuration_manager.patch_size
        padded, unpadded = pad_nd_image(data, patch, "constant", {"value": 0}, True, None)
        tiles = self.nnunet._internal_get_sliding_window_slicers(padded.shape[1:])
        blend = compute_gaussian.__wrapped__(tuple(patch), 1 / 8, 1, torch.float32, torch.device("cpu"))
        total, sums = torch.zeros(padded.shape[1:]), dict[Any, Tensor]()
        with self._hooks():
            weights = sum(self._gradients(padded[tile], list(channels.values())) for tile in tiles)
            for tile in tiles:
                with torch.no_grad():
                    self._forward(padded[tile])
                    cams = torch.einsum("ck,k...->c...", weights, self._features[0].float())
                total[tile[1:]] += blend
                for key, own in (*zip(channels, cams, strict=True), *self._attention.items()):
                    if key not in sums:
                        sums[key] = torch.zeros_like(total)
                    sums[key][tile[1:]] += blend * resized(own.float().cpu(), patch)
        means = {key: (own / total)[unpadded[1:]] for key, own in sums.items()}
        heat = {name: means.pop(name).relu() for name in channels}
        flat_axes = 3 - len(patch)
        return (
            {name: own / (own.max() or 1) for name, own in heat.items()},
            {flat_axes + axis: own for axis, own in means.items()},
        )

    def _gradients(self, tile: Tensor, channels: list[int]) -> Tensor:
        """``(channels, features)``"""
        logits = self._forward(tile)[0]
        rows = []
        for channel in channels:
            inside = (
                logits[channel] > 0 if self.nnunet.label_manager.has_regions else logits.argmax(0) == channel
            )
            row = torch.zeros(self._features.shape[1], device=logits.device)
            if inside.any():
                [gradient] = torch.autograd.grad(
                    logits[channel][inside].sum(), self._features, retain_graph=True
                )
                row = gradient[0].flatten(1).float().sum(dim=1)
            rows.append(row)
        return torch.stack(rows)

    def _forward(self, tile: Tensor) -> Tensor:
        logits = self.network(tile[None].to(self.nnunet.device))
        is_map = isinstance(self._features, Tensor) and self._features.ndim == logits.ndim
        if not is_map or (torch.is_grad_enabled() and not logits.requires_grad):
            choices = format_list(_stages(self.network))
            raise SlenderError(
                f"{self.layer} gives no features for the output. Choose, say, from: {choices}."
            )
        return logits

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        """Of a layer that runs twice, and of all attentions, the last to run counts."""

        def keep_features(_: nn.Module, __: Any, features: Any) -> Any:
            if isinstance(features, Tensor):
                self._features = features.detach().requires_grad_()
                return self._features.clone()  # which the next layer may change in place
            return None

        def keep_attention(axes: tuple[int, ...], _: nn.Module, __: Any, weights: Tensor) -> None:
            self._attention = dict(zip(axes, weights[0].detach(), strict=True))

        with ExitStack() as hooks:
            hooks.enter_context(self.network.get_submodule(self.layer).register_forward_hook(keep_features))
            for module in self.network.modules():
                if isinstance(module, MultiDirectionalAttention):
                    hooks.enter_context(
                        module.softmax.register_forward_hook(partial(keep_attention, module.axes))
                    )
            yield


def resized(values: Tensor, size: Any) -> Tensor:
    mode = "bilinear" if values.ndim == 2 else "trilinear"
    return functional.interpolate(values[None, None], tuple(size), mode=mode)[0, 0]


def _stages(network: nn.Module) -> list[str]:
    names = [name for name, _ in network.named_modules()]
    return [name for name in names if name.rpartition(".")[0].endswith("coder.stages")] or names[1:]


def _usual_layer(network: nn.Module) -> str:
    """The decoder's last stage but one. The last would only repeat the logits."""
    if not (stages := [name for name in _stages(network) if name.startswith("decoder.stages.")]):
        raise SlenderError(f"Give this network a --layer, such as one of: {format_list(_stages(network))}.")
    return stages[-2:][0]
