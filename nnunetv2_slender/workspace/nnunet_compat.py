"""The parts of nnU-Net 2.9's API that this package uses, with backports for nnU-Net 2.8.1.

pip resolves 2.8.1 where the package index lacks a dependency of 2.9. No other module depends on the version.
To end support for 2.8.1, replace the imports from this module by those in the first branch, and delete it.
"""

import importlib.util
import json
import os
import pkgutil
import sys
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors import safe_open

from nnunetv2_slender.errors import CommandError
from nnunetv2_slender.workspace import checkpoints

__all__ = [
    "AllReduceGrad",
    "load_checkpoint_file",
    "locate_module_class",
    "nnUNetPredictor",
    "nnUNetTrainer",
    "outputs_to_host",
    "safetensors_filename",
]

if importlib.util.find_spec("nnunetv2.utilities.checkpoints"):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.checkpoints import load_checkpoint_file, safetensors_filename
    from nnunetv2.utilities.collate_outputs import outputs_to_host
    from nnunetv2.utilities.ddp import AllReduceGrad
    from nnunetv2.utilities.get_network_from_plans import locate_module_class
else:
    from nnunetv2.inference import predict_from_raw_data
    from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as trainer_module
    from nnunetv2.utilities.ddp_allgather import AllGatherGrad

    _UPGRADE_HINT = (
        "nnU-Net 2.8.1 is installed and cannot read it. Run pip install nnunetv2==2.9.2, "
        "and add --no-deps if pip finds no batchgeneratorsv2>=0.3.10."
    )

    class nnUNetTrainer(trainer_module.nnUNetTrainer):  # type: ignore[no-redef]
        """Adds the attributes of 2.9's trainer, and rejects the files that only 2.9 can read."""

        def __init__(
            self,
            plans: dict[str, Any],
            configuration: str,
            fold: int | str,
            dataset_json: dict[str, Any],
            device: torch.device,
        ):
            is_resuming = plans["continue_training"]
            super().__init__(plans, configuration, fold, dataset_json, device)
            self.global_rank = self.local_rank  # 2.8.1 trains on one node.
            self.local_world_size = torch.distributed.get_world_size() if self.is_ddp else 1
            for path in checkpoints.list_checkpoints(Path(self.output_folder)):
                if is_resuming and path.suffix == checkpoints.SAFETENSORS:
                    raise CommandError(f"nnU-Net 2.9 wrote the checkpoint {path}. {_UPGRADE_HINT}")

        def initialize(self) -> None:
            data_directory = Path(self.preprocessed_dataset_folder)
            if any(data_directory.glob("*_properties.json")) and not any(data_directory.glob("*.pkl")):
                raise CommandError(f"nnU-Net 2.9 preprocessed {data_directory}. {_UPGRADE_HINT}")
            super().initialize()

        def on_train_end(self) -> None:
            super().on_train_end()
            self._shutdown_dataloaders()

        def _shutdown_dataloaders(self) -> None:
            for loader in (self.dataloader_train, self.dataloader_val):
                if hasattr(loader, "_finish"):
                    loader._finish()

    class nnUNetPredictor(predict_from_raw_data.nnUNetPredictor):  # type: ignore[no-redef]
        """Loads checkpoints of both formats, and runs no code from the model's files."""

        def initialize_from_trained_model_folder(self, *arguments: Any) -> None:
            restricted_torch = SimpleNamespace(
                load=lambda filename, map_location, **_: load_checkpoint_file(filename, map_location),
                device=torch.device,
                compile=torch.compile,
            )
            with (
                patch.object(predict_from_raw_data, "torch", restricted_torch),
                patch("pydoc.locate", locate_module_class),
            ):
                super().initialize_from_trained_model_folder(*arguments)

    class AllReduceGrad:  # type: ignore[no-redef]
        """The differentiable sum over all ranks."""

        @staticmethod
        def apply(tensor: torch.Tensor) -> torch.Tensor:
            return AllGatherGrad.apply(tensor).sum(dim=0)

    def safetensors_filename(filename: str) -> str:
        """Return the filename under which nnU-Net saves a checkpoint. 2.8.1 does not change it."""
        return filename

    def outputs_to_host(outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the steps' outputs with each tensor converted to a NumPy array."""
        return [
            {key: value.cpu().numpy() if torch.is_tensor(value) else value for key, value in output.items()}
            for output in outputs
        ]

    def load_checkpoint_file(
        filename: str, map_location: Any = "cpu", keys: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint's tensors and plain data. Like 2.9 for `.pth` files, this ignores `keys`."""
        path = Path(filename)
        path = checkpoints.find_checkpoint(path.parent, path.name) or path
        if path.suffix == checkpoints.SAFETENSORS:
            return _load_for_prediction(path)
        # The logged metrics are NumPy scalars.
        dtypes = [type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"]
        rebuild_scalar = np.float32().__reduce__()[0]
        numpy_1_alias = (rebuild_scalar, "numpy.core.multiarray.scalar")
        safe_globals: list[Any] = [rebuild_scalar, numpy_1_alias, np.dtype, *dtypes]
        with torch.serialization.safe_globals(safe_globals):
            return torch.load(path, map_location, weights_only=True)

    def _load_for_prediction(path: Path) -> dict[str, Any]:
        """Return the entries that the predictor reads from a checkpoint of nnU-Net 2.9."""
        with safe_open(path, "pt") as file:
            metadata = {key: json.loads(value) for key, value in file.metadata().items()}
            state = json.loads(file.get_tensor("__nnunet_checkpoint_state__").numpy().tobytes())
            references = dict(state["network_weights"].get("items") or state["network_weights"])
            weights = {key: file.get_tensor(value["name"]).clone() for key, value in references.items()}
        return metadata | {"network_weights": weights, "init_args": metadata}

    def locate_module_class(name: str) -> type[torch.nn.Module] | None:
        """Return the `nn.Module` class that a plans file names, or None if it does not exist.

        Raises:
            ValueError: If resolving `name` would import untrusted code, or it is not such a class.
        """
        trusted_packages = [
            *("torch", "dynamic_network_architectures", "nnunetv2"),
            *(entry_point.module for entry_point in entry_points(group="nnunetv2.plugins")),
            *os.environ.get("nnUNet_trusted_packages", "").replace(",", " ").split(),
        ]
        parts = name.split(".")
        is_trusted = parts[0] in sys.modules or name.startswith(tuple(f"{p}." for p in trusted_packages))
        if not is_trusted or not all(part.isidentifier() and not part.startswith("_") for part in parts):
            raise ValueError(
                f"The plans name {name!r}, which is not a public class of a trusted package. "
                f"If you trust it, set nnUNet_trusted_packages={parts[0]}."
            )
        try:
            located = pkgutil.resolve_name(name)
        except ImportError, AttributeError:
            return None
        if not (isinstance(located, type) and issubclass(located, torch.nn.Module)):
            raise ValueError(f"The plans name {name!r}, which is not a torch.nn.Module class.")
        return located
