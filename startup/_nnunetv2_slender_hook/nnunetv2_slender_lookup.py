"""Answers nnU-Net's search for a trainer.

nnU-Net unloads every module of a folder that it scanned, and a class defined in one could not be
pickled for worker processes. So the classes live in the package, and this module only points to them.
"""


def __getattr__(name: str) -> type:
    if not name.startswith("nnUNetTrainer"):
        raise AttributeError(name)
    from nnunetv2_slender import trainers

    return getattr(trainers, name)
