"""Each trainer picks a network and a loss. The names follow the papers' tables."""

from functools import partial
from typing import Any, ClassVar

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from torch import nn

from nnunetv2_slender.architectures import BoTUNet, CMRUNet, DeepLabV3, MedNeXt, with_cmr_bottleneck
from nnunetv2_slender.errors import SlenderError
from nnunetv2_slender.trainers.base import SlenderTrainer
from nnunetv2_slender.trainers.network_builder import NetworkClass
from nnunetv2_slender.trainers.optimizers import Recipe

# The CMR paper's Table 1


class nnUNetTrainerCMR(SlenderTrainer):
    """The CMR U-Net, with Dice + 0.8 CE + β contour."""

    network_class: ClassVar[NetworkClass] = CMRUNet
    use_contour_loss = True


class nnUNetTrainerCMR_AAB(nnUNetTrainerCMR):
    """With an axial-attention bottleneck."""

    network_class = partial(CMRUNet, bottleneck="axial")


class nnUNetTrainerCMR_NoBL(nnUNetTrainerCMR):
    """With no bottleneck."""

    network_class = partial(CMRUNet, bottleneck=None)


class nnUNetTrainerCMR_NoGC(nnUNetTrainerCMR):
    """With plain additive skips."""

    network_class = partial(CMRUNet, gated_skips=False)


class nnUNetTrainerCMR_NoCL(nnUNetTrainerCMR):
    """With no contour term. α and the class weights stay, so that nothing else differs."""

    def beta(self, progress: float) -> float:
        return 0.0


class nnUNetTrainerContour(SlenderTrainer):
    """The plans' own network, with the CMR paper's loss."""

    use_contour_loss = True


class nnUNetTrainerUNet_CMRB(nnUNetTrainerContour):
    """The same, with CMR blocks as its bottleneck."""

    @classmethod
    def build_network(cls, *args: Any) -> nn.Module:
        return with_cmr_bottleneck(super().build_network(*args))


# The BoT-UNet paper's Table 2


class nnUNetTrainerBoT(SlenderTrainer):
    """BoT-UNet with CFEB, HFIB and backward fusion, and nnU-Net's own loss."""

    network_class: ClassVar[NetworkClass] = BoTUNet
    # The decay bounds the weights, and with them the attention's logits and half-precision features.
    recipe = Recipe("adamw", learning_rate=0.001, weight_decay=0.05, warmup=0.05)


class nnUNetTrainerBoT_CFEB_HFIB(nnUNetTrainerBoT):
    network_class = partial(BoTUNet, backward_fusion=False)


class nnUNetTrainerBoT_HFIB(nnUNetTrainerBoT):
    network_class = partial(BoTUNet, cfeb=False, backward_fusion=False)


class nnUNetTrainerBoT_CFEB(nnUNetTrainerBoT):
    network_class = partial(BoTUNet, hfib=False, backward_fusion=False)


class nnUNetTrainerBoT_Base(nnUNetTrainerBoT):
    network_class = partial(BoTUNet, hfib=False, cfeb=False, backward_fusion=False)


# The control and the rivals, all with nnU-Net's own loss


class nnUNetTrainerBaseline(SlenderTrainer):
    """The fair control: the plans' own network, on the schedule in the settings."""

    may_use_skeleton_loss = False


class nnUNetTrainerMedNeXt(SlenderTrainer):
    """MedNeXt-S, with its authors' optimiser and learning rate."""

    network_class = MedNeXt
    recipe = Recipe("adamw", learning_rate=0.001)


class nnUNetTrainerDeepLabV3(SlenderTrainer):
    network_class = DeepLabV3

    @classmethod
    def check_configuration(cls, configuration: ConfigurationManager) -> None:
        if len(configuration.patch_size) != 2:
            raise SlenderError("torchvision's DeepLabV3 is 2D only. Train the configuration 2d.")
        if configuration.batch_size < 2:
            raise SlenderError("DeepLabV3 needs a batch of 2 or more. Set it with slender plan --batch-size.")
