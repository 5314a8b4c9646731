"""Building a network from nnU-Net's plans, and choosing the tile size that it predicts with."""

from collections.abc import Callable, Sequence
from typing import Any

from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from dynamic_network_architectures.building_blocks.regularization import SqueezeExcite
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import nn

from nnunetv2_slender.architectures import CMRUNet, PlannedNetwork, WindowAttention, accelerate, with_packing
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.planning.settings import PLANS_KEY
from nnunetv2_slender.planning.tiling import tile_of, tiling_of
from nnunetv2_slender.trainers.nan_detection import check_prediction
from nnunetv2_slender.workspace.nnunet_compat import locate_module_class

type NetworkClass = Callable[..., nn.Module]

# Their output depends on the size of the input, so they must predict at the size that they trained on.
_GLOBAL_LAYERS = (
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.GroupNorm,
    nn.LayerNorm,
    SqueezeExcite,
    WindowAttention,
)


def instantiate_network(
    network_class: NetworkClass | None,
    configuration: ConfigurationManager,
    input_channels: int,
    output_channels: int,
    deep_supervision: bool,
) -> nn.Module:
    """Call `network_class`, or else the class that the plans name, with the plans' arguments."""
    class_name = configuration.network_arch_class_name
    arguments = dict(configuration.network_arch_init_kwargs)
    class_keys = configuration.network_arch_init_kwargs_req_import
    if network_class is None:
        return get_network_from_plans(
            class_name, arguments, class_keys, input_channels, output_channels, True, deep_supervision
        )
    # get_network_from_plans needs an importable name, which a partial or a user's class may lack.
    try:
        arguments |= {key: locate_module_class(arguments[key]) for key in class_keys if arguments[key]}
    except ValueError as error:
        raise SlenderError(str(error)) from error
    if "n_blocks_per_stage" in arguments:  # ResEnc plans
        arguments["n_conv_per_stage"] = arguments.pop("n_blocks_per_stage")
    network: Any = network_class(
        input_channels=input_channels,
        num_classes=output_channels,
        deep_supervision=deep_supervision,
        **arguments,
    )
    return network.apply(network.initialize) if hasattr(network, "initialize") else network


def get_packing(configuration: ConfigurationManager) -> Sequence[int]:
    """Return the block of voxels that the network treats as the channels of one voxel."""
    entries = configuration.configuration
    return tiling_of(entries).packing if PLANS_KEY in entries else [1]


def prepare_network(network: nn.Module, packing: Sequence[int]) -> None:
    """Add the fast path, the packing and the check for non-finite predictions, in place."""
    # Other networks may require contiguous tensors.
    if isinstance(network, PlannedNetwork | PlainConvUNet | ResidualEncoderUNet):
        accelerate(network)
    if max(packing) > 1:
        with_packing(network, packing)
    network.register_forward_hook(check_prediction)


def use_prediction_tile(configuration: ConfigurationManager, network: nn.Module) -> None:
    """Replace the `patch_size` that nnU-Net's predictors read by the planned tile, if the network allows."""
    if PLANS_KEY in configuration.configuration and _has_local_receptive_field(network):
        configuration.configuration["patch_size"] = tile_of(configuration.configuration)


def _has_local_receptive_field(network: nn.Module) -> bool:
    network_class = getattr(network, "unpacked_class", type(network))
    if network_class not in (CMRUNet, PlainConvUNet, ResidualEncoderUNet):
        return False
    return not any(isinstance(module, _GLOBAL_LAYERS) for module in network.modules())


def unwrap_network(network: Any) -> Any:
    """Return `network` without its DDP and `torch.compile` wrappers."""
    if isinstance(network, nn.parallel.DistributedDataParallel):
        network = network.module
    return getattr(network, "_orig_mod", network)
