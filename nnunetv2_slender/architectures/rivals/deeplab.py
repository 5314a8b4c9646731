"""torchvision's DeepLabV3 (Chen et al. 2017)."""

from typing import Any

from torch import Tensor, nn

from nnunetv2_slender.architectures.layers import call
from nnunetv2_slender.architectures.network import PlannedNetwork
from nnunetv2_slender.architectures.rivals.scales import at_planned_scales


class DeepLabV3(PlannedNetwork):
    """DeepLabV3 on a ResNet-50, from random weights. `PlannedNetwork` has its arguments and its shapes.

    It is 2D only, takes no widths or layers from the plans, and needs a batch of two to train. Its one
    output has an eighth of the input's resolution, and is resized to each supervised scale.
    """

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if self.layers.conv_op is not nn.Conv2d:
            raise ValueError("torchvision's DeepLabV3 is 2D only, so conv_op must be torch.nn.Conv2d")
        from torchvision.models.segmentation import deeplabv3_resnet50

        model = deeplabv3_resnet50(weights=None, weights_backbone=None)
        self.encoder = model.backbone
        self.encoder.conv1 = self.layers.conv(self.plan[0].input_channels, 64, 7, stride=2, bias=False)
        nn.init.kaiming_normal_(self.encoder.conv1.weight, mode="fan_out")  # as the layer it replaces
        *head, classifier = model.classifier
        self.decoder = self.make_decoder([nn.Sequential(*head)], [classifier.in_channels])

    def logits(self, x: Tensor) -> list[Tensor]:
        features = x
        for layer in (*self.encoder.values(), *self.decoder.stages):
            is_stage = isinstance(layer, nn.Sequential)  # The stem's ReLU works in place.
            features = call(layer, features, checkpointed=self.gradient_checkpointing and is_stage)
        return at_planned_scales(self, x.shape[2:], self.decoder.logits([features]))
