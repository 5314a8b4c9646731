"""Casting rays into a segmentation, one coronal slice at a time."""

import cv2
import numpy as np
from scipy import ndimage

from nnunetv2_slender.colours import class_colours
from nnunetv2_slender.guidance.meshes.segmentation import Segmentation

_MOST_VOXELS_A_SIDE = 64


class Organ:
    """All classes as one body. Its own coordinates are (x, y, z) indices into a cropped, coarse grid."""

    def __init__(self, segmentation: Segmentation):
        names = list(segmentation.labelling.classes)
        classes = np.zeros(segmentation.ids.shape, np.uint16)
        for number, name in enumerate(names, 1):
            classes[segmentation.mask(name)] = number
        [box] = ndimage.find_objects((classes > 0).view(np.uint8))
        stride = -(-max(classes[box].shape) // _MOST_VOXELS_A_SIDE)
        classes = np.pad(classes[box], 2 * stride)
        coarse = np.s_[::stride, ::stride, ::stride]
        body = ndimage.gaussian_filter((classes > 0).astype(np.float32), 0.8 * stride)[coarse]
        self._slices = np.ascontiguousarray(body.transpose(1, 0, 2))
        nearest = ndimage.distance_transform_edt(
            classes[coarse] == 0, return_distances=False, return_indices=True
        )
        palette = np.array([(0, 0, 0), *class_colours(names).values()], np.float32)[:, ::-1]
        self._colours = palette[classes[coarse][tuple(nearest)]]

        self.axes = stride * segmentation.axes
        self.origin = segmentation.origin + segmentation.axes @ [
            part.start - 2 * stride for part in box[::-1]
        ]
        inside = np.argwhere(classes[coarse])[:, ::-1] @ self.axes.T + self.origin
        self.centre = inside.mean(axis=0)
        self.length = float(np.ptp(inside, axis=0).max() + np.linalg.norm(self.axes, axis=0).max())

    def cast(self, eye: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a picture of rays from the front: the multiple of each that reaches the surface, and the
        body's density along it, which is over 1/2 for a hit. A miss ends where it comes closest."""
        inverse = np.linalg.inv(self.axes)
        start, ways = (inverse @ (eye - self.origin)).tolist(), (rays @ inverse.T).astype(np.float32)
        across, up = ways[..., 0] / ways[..., 1], ways[..., 2] / ways[..., 1]
        densities = np.empty((len(self._slices), *across.shape), np.float32)
        for y, picture in enumerate(self._slices):
            x, z = start[0] + (y - start[1]) * across, start[2] + (y - start[1]) * up
            # The greatest so far, so that each ray crosses any level once.
            densities[y] = np.maximum(
                cv2.remap(picture, x, z, cv2.INTER_LINEAR), densities[y - 1] if y else 0
            )
        level = np.minimum(densities[-1], 0.5)
        first = np.maximum((densities < level).sum(axis=0, dtype=np.int16), 1)[None]
        before, after = (np.take_along_axis(densities, index, axis=0)[0] for index in (first - 1, first))
        y = first[0] - (after - level) / np.maximum(after - before, 1e-6)
        return (y - start[1]) / ways[..., 1], densities[-1]

    def colours(self, points: np.ndarray) -> np.ndarray:
        """The BGR of the nearest class."""
        x, y, z = np.moveaxis((points - self.origin) @ np.linalg.inv(self.axes).T + 0.5, -1, 0).astype(int)
        voxels = np.ravel_multi_index((z, y, x), self._colours.shape[:3], mode="clip")
        return self._colours.reshape(-1, 3).take(voxels, axis=0)
