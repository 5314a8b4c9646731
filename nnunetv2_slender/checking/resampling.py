"""What nnU-Net's resampling does to labels, by its own functions, and a spacing that spares them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunetv2_slender.checking.blocks import MOST_VOXELS, Block
from nnunetv2_slender.comparison.scoring.evaluation import in_threads
from nnunetv2_slender.comparison.scoring.labelling import Labelling
from nnunetv2_slender.metrics import cldice, dice
from nnunetv2_slender.metrics.topology import count_pieces
from nnunetv2_slender.planning.spacing import NEAREST_LABELS, resolve_target_spacing
from nnunetv2_slender.planning.topology import Configuration

_LEAST_DICE, _LEAST_CLDICE, _MOST_PIECES = 0.9, 0.95, 1.2
_REFINEMENTS = (1, 1.5, 2)  # of the finest case's spacing
_MOST_GROWTH = 32  # of the number of voxels


@dataclass(frozen=True)
class RoundTrip:
    """Of one class in the cases that are resampled, to the planned spacing and back. Pieces are summed."""

    cases: int
    dice: float
    cldice: float
    pieces: int
    #: In the labels that the network trains on.
    pieces_there: int
    pieces_back: int

    @classmethod
    def of(cls, cases: Sequence[Sequence[float]]) -> RoundTrip:
        """From each case's figures, in the order of the fields."""
        means, sums = np.mean(cases, axis=0), np.sum(cases, axis=0)
        return cls(len(cases), float(means[0]), float(means[1]), *map(int, sums[2:]))

    @property
    def hurts(self) -> bool:
        is_broken = max(self.pieces_there, self.pieces_back) > _MOST_PIECES * self.pieces
        return is_broken or self.dice < _LEAST_DICE or self.cldice < _LEAST_CLDICE


@dataclass(frozen=True)
class SpacingSuggestion:
    #: In the reader's axis order, as `slender plan --spacing` takes it.
    spacing: Sequence[float]
    growth: float
    trips: Mapping[str, RoundTrip]


@dataclass(frozen=True)
class Resampling:
    configuration: Configuration
    transpose: Sequence[int]
    labelling: Labelling

    @property
    def spacing(self) -> list[Any]:
        """In the reader's axis order. It is None where cases keep their spacing."""
        planned = self.configuration["spacing"]
        return [planned[i] for i in np.argsort(self.transpose[-len(planned) :])]

    def round_trips(self, blocks: Sequence[Block]) -> dict[str, RoundTrip]:
        """Classes of which no case is resampled are left out."""
        found = defaultdict(list)
        for own in in_threads(self._round_trip, blocks, _MOST_GROWTH * MOST_VOXELS):
            for name, figures in own.items():
                found[name].append(figures)
        return {name: RoundTrip.of(rows) for name in self.labelling.classes if (rows := found[name])}

    def suggest_spacing(
        self, blocks: Sequence[Block], spacings: Sequence[Sequence[float]]
    ) -> SpacingSuggestion | None:
        """The coarsest spacing that hurts no class, with labels resampled by their nearest voxel.

        Interpolation breaks a diagonal line at any spacing. The nearest voxel breaks none, as long as
        no case is made coarser.
        """
        planned = np.array(self.configuration["spacing"])
        axes = list(self.transpose[-len(planned) :])
        finest = np.minimum(planned, np.min(spacings, axis=0)[axes])
        for refinement in _REFINEMENTS:
            spacing = np.array([float(f"{length:.6g}") for length in finest / refinement])
            if (growth := math.prod(planned / spacing)) > _MOST_GROWTH:
                break
            finer = replace(
                self, configuration=self.configuration | NEAREST_LABELS | {"spacing": spacing.tolist()}
            )
            trips = finer.round_trips(blocks)
            if not any(trip.hurts for trip in trips.values()):
                return SpacingSuggestion(finer.spacing, growth, trips)
        return None

    def _round_trip(self, block: Block) -> dict[str, tuple[float, ...]]:
        manager = ConfigurationManager(self.configuration)
        ids, spacing = block.ids.transpose(self.transpose), [block.spacing[axis] for axis in self.transpose]
        target = resolve_target_spacing(manager.spacing, spacing)
        shape = np.maximum(compute_new_shape(ids.shape, spacing, target), 1)
        if tuple(shape) == ids.shape or not block.names:
            return {}
        resampled = manager.resampling_fn_seg(ids[None].astype(np.int16), shape, spacing, target)[0]
        figures = {}
        for name in block.names:
            before, there = self.labelling.mask(ids, name), self.labelling.mask(resampled, name)
            # As a perfect prediction would come back.
            back = manager.resampling_fn_probabilities(
                there[None].astype(np.float32), ids.shape, target, spacing
            )
            after = np.asarray(back[0]) > 0.5
            figures[name] = (
                dice(after, before),
                cldice(after, before),
                *map(count_pieces, (before, there, after)),
            )
        return figures
