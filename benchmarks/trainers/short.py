"""For timing epochs: nothing is changed but their number and length."""

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunetv2_slender.trainers import nnUNetTrainerCMR


def shorten(trainer: nnUNetTrainer) -> None:
    trainer.num_epochs = 2
    trainer.num_iterations_per_epoch = 50 if trainer.device.type == "cuda" else 4
    trainer.num_val_iterations_per_epoch = max(1, trainer.num_iterations_per_epoch // 5)


class nnUNetTrainer_Short(nnUNetTrainer):
    def initialize(self) -> None:
        shorten(self)
        super().initialize()


class nnUNetTrainerCMR_Short(nnUNetTrainerCMR):
    def initialize(self) -> None:
        shorten(self)
        super().initialize()
