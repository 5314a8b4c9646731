"""Two processes on the CPU. nnU-Net's own -num_gpus needs CUDA, and is in test_gpu.py."""

import math
import os
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from networks import TRAINERS, build
from nnunetv2.run.run_training import get_trainer_from_args
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from workspace import FINAL, TINY, requires_nnunet_2_9

from nnunetv2_slender.trainers import schedules
from nnunetv2_slender.trainers.compound_loss import CompoundLoss
from nnunetv2_slender.workspace.nnunet_compat import load_checkpoint_file

pytestmark = [pytest.mark.slow, requires_nnunet_2_9]

SHARES = (slice(0, 1), slice(1, 3))  # uneven, as nnU-Net shares out a batch of three


def targets_for(outputs, regions):
    """Class 2 is only in the last sample, and so absent from the first process."""
    ids = [torch.randint(2, (3, 1, *output.shape[2:])) for output in outputs]
    for target in ids:
        target[2, :, :2], target[0, :, -1] = 2, 3
    return [torch.cat((t == 1, t == 2, t % 3 > 0, t == 3), 1) for t in ids] if regions else ids


def same_as_one_process(rank, name, regions, batch_dice):
    torch.manual_seed(0)
    network, x = build(name, "2d")
    network, x = network.eval(), torch.randn(3, *x.shape[1:])  # Batch norm is synchronised only on CUDA.
    network.gradient_checkpointing = regions
    outputs = network(x)
    targets = targets_for(outputs, regions)
    targets.append(torch.rand(targets[0][:, :3].shape) < 0.5)  # as tubes
    whole, shared = (
        CompoundLoss(
            [1, 2, 3][: 2 + regions],
            [1, 1e-6],
            alpha=0.8,
            skeleton_weight=1,
            regions=regions,
            ignore_label=3,
            batch_dice=batch_dice,
            ddp=ddp,
        )
        for ddp in (False, True)
    )
    whole.beta.fill_(0.3)
    shared.beta.fill_(0.3)
    expected = torch.autograd.grad(whole(outputs, targets), list(network.parameters()))

    parallel = DistributedDataParallel(network)
    for _ in range(2):  # DDP finds a parameter without a gradient at the second step.
        network.zero_grad()
        shared(parallel(x[SHARES[rank]]), [target[SHARES[rank]] for target in targets]).backward()
    assert_close(shared.terms, whole.terms, msg=name)
    assert_close([p.grad for p in network.parameters()], list(expected), rtol=1e-3, atol=1e-4, msg=name)


def whole_training(rank):
    """As torchrun starts it on two nodes, where both processes have local rank 0."""
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    stock.DDP = lambda network, **_: DistributedDataParallel(network)
    schedules.monotonic = lambda: (1 + 5 * rank) * time.monotonic()  # Only rank 0's clock may count.
    initialize = stock.nnUNetTrainer.__init__

    def initialize_on_cpu(trainer, plans, configuration, fold, dataset_json, device):
        """nnU-Net requires a CUDA device under DDP, and is otherwise independent of it."""
        with mock.patch("torch.cuda.set_device"):
            initialize(trainer, plans, configuration, fold, dataset_json, torch.device("cuda"))
        trainer.device, trainer.grad_scaler = device, None

    stock.nnUNetTrainer.__init__ = initialize_on_cpu
    trainer = get_trainer_from_args("1", "2d", 0, "nnUNetTrainerCMR", "test", device=torch.device("cpu"))
    trainer.save_every_seconds = 0
    trainer.run_training()
    distributed.barrier()
    saved = load_checkpoint_file(str(Path(trainer.output_folder, FINAL)))
    assert trainer.batch_size == 1
    assert_close(saved["network_weights"], trainer.network.module.state_dict())

    trainer.current_epoch = 0
    batch = next(trainer.get_dataloaders()[0])
    images = [torch.empty_like(batch["data"]) for _ in range(2)]
    distributed.all_gather(images, batch["data"])
    assert trainer._get_seed_entropy()[-1] == rank
    assert not torch.equal(*images)

    batch["keys"], batch["data"][0, 0, 0, 0] = [f"case {rank}"], math.nan if rank else 0
    trainer.network.train()
    trainer.train_step(batch)
    with pytest.raises(SystemExit, match="images of case 1 contain NaN"):
        trainer.on_train_epoch_end([])


def process(rank, meeting):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", meeting, timedelta(minutes=5), world_size=2, rank=rank)
    for number, trainer in enumerate(TRAINERS):
        same_as_one_process(rank, trainer, regions=number % 2 == 1, batch_dice=number % 4 > 1)
    whole_training(rank)
    distributed.destroy_process_group()


def test_every_network_and_the_loss_train_as_in_one_process_and_so_does_a_whole_fold(phantoms):
    options = TINY.replace("--iterations 2", "--minutes 0.04 --warmup 0.9 --seed 0")
    earlier = phantoms.trainer(options, configuration="2d")
    earlier.on_train_start()
    earlier.on_train_end()
    multiprocessing.spawn(process, ((phantoms.directory / "meeting").as_uri(),), nprocs=2)
    assert [path.name for path in Path(earlier.output_folder_base).glob("earlier/*")] == ["fold_0.1"]
