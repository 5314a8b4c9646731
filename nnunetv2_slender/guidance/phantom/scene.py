"""The phantom's frames: a wet, textured organ on tissue that moves by itself, and things that pass by."""

import cv2
import numpy as np

from nnunetv2_slender.guidance.phantom.organ import Organ
from nnunetv2_slender.guidance.phantom.scope import RATE, Hand, Lens

#: Frames of every PERIOD, in which an instrument sweeps across, and in which a swab covers the view.
PERIOD, INSTRUMENT, SWAB = 300, range(50, 130), range(170, 220)
NOISE = 4  # grey levels
_COARSE = 4  # Rays are cast every few pixels, and the texture is looked up at each.
_TEXELS = 768  # along the organ
_FLESH, _BED = np.array([70, 80, 175], np.float32), np.array([70, 125, 165], np.float32)


class Scene:
    def __init__(self, organ: Organ, size: tuple[int, int], seed: int, contrast: float = 1):
        self._rng = np.random.default_rng(seed)
        self.organ, self.lens, self.hand = organ, Lens(size), Hand(organ, self._rng)
        self._texture = _tissue(self._rng, contrast)
        # On the same tile, the bed would hold exact twins of the organ.
        self._bed_texture = _tissue(np.random.default_rng([seed, 1]), contrast)
        self._noise = self._rng.normal(0, NOISE, (size[1] + 64, size[0] + 64, 3)).round().astype(np.int8)
        columns, rows = ((np.arange(n // _COARSE) + 0.5) * n / (n // _COARSE) - 0.5 for n in size)
        self._rays = self.lens.rays(np.stack(np.meshgrid(columns, rows), axis=-1)).astype(np.float32)
        self._sideways = organ.axes[:, ::2] / np.linalg.norm(organ.axes[:, ::2], axis=0)
        self._pattern = cv2.resize(self._texture[:576], size)

    def frame(self, index: int) -> tuple[np.ndarray, float]:
        """The picture, and the share of the organ in it that something hides."""
        picture, on_organ = self.unobstructed(index)
        hidden = np.zeros_like(on_organ)
        step = index % PERIOD
        if step in INSTRUMENT:
            self._pass(picture, hidden, INSTRUMENT.index(step) / len(INSTRUMENT), 0.13, (150, 145, 140))
        if step in SWAB:
            self._pass(picture, hidden, SWAB.index(step) / len(SWAB), 2.5, (170, 180, 215))
        top, left = self._rng.integers(64, size=2)
        noise = self._noise[top : top + picture.shape[0], left : left + picture.shape[1]]
        share = cv2.countNonZero(hidden & on_organ) / max(1, cv2.countNonZero(on_organ))
        return cv2.add(picture, noise, dtype=cv2.CV_8U), share

    def unobstructed(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The picture without noise, and 1 where it shows the organ."""
        rotation, translation = self.hand.pose(index)
        eye, rays, length = (
            -translation @ rotation,
            self._rays @ rotation.astype(np.float32),
            self.organ.length,
        )
        depth, density = self.organ.cast(eye, rays)
        points = eye + depth[..., None] * rays
        back = np.cross(*self._sideways.T[::-1])
        bed_depth = ((self.organ.centre - eye) @ back + 0.3 * length * np.sign(rays[0, 0] @ back)) / (
            rays @ back
        )
        breath = np.sin(2 * np.pi * index / (4 * RATE))
        bed = eye + bed_depth[..., None] * rays + length * (2.3 + 0.04 * breath)

        on_organ = (self._enlarged(density) > 0.5).view(np.uint8)
        texture = self._textured(bed, self._bed_texture)
        cv2.copyTo(self._textured(points, self._texture), on_organ, texture)

        # The lamp is on the camera, so shading and highlights move over the tissue.
        is_hit, facing = density > 0.5, _facing(depth[..., None] * self._rays)
        lamp = (1 + 0.1 * breath) / np.sum(self._rays**2, axis=-1) ** 0.7
        light = lamp * np.where(
            is_hit, (0.35 + 0.65 * facing) * length / depth, 0.6 * length / bed_depth + 0.2
        )
        colour = np.where(is_hit[..., None], 0.8 * _FLESH + 0.2 * self.organ.colours(points), _BED)
        lit, glint = colour * light[..., None], (130 * is_hit * facing**300)[..., None].repeat(3, axis=2)
        lit, glint = (
            self._enlarged(cv2.GaussianBlur(each, (3, 3), 0), np.uint8)
            for each in (lit, glint.astype(np.float32))
        )
        return cv2.add(_modulated(lit, texture), glint), on_organ

    def _textured(self, points: np.ndarray, tile: np.ndarray) -> np.ndarray:
        texels = self._enlarged((points - self.organ.centre) @ self._sideways * (_TEXELS / self.organ.length))
        return cv2.remap(tile, texels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)

    def _pass(
        self,
        picture: np.ndarray,
        hidden: np.ndarray,
        progress: float,
        breadth: float,
        colour: tuple[int, ...],
    ) -> None:
        """A slanted band, `breadth` frames wide, crosses. Its own texture could carry points off."""
        width, height = self.lens.size
        left = width * (progress * (1.3 + breadth) - breadth)
        corners = np.array([(0, 0), (breadth, 0), (breadth - 0.3, 1), (-0.3, 1)]) * self.lens.size + (left, 0)
        cv2.fillConvexPoly(hidden, corners.round().astype(np.int32), 255)
        band = _modulated(
            np.full((height, width, 3), colour, np.uint8), np.roll(self._pattern, round(left), axis=1)
        )
        cv2.copyTo(band, hidden, picture)

    def _enlarged(self, coarse: np.ndarray, kind: type = np.float32) -> np.ndarray:
        return cv2.resize((coarse.clip(0, 255) if kind is np.uint8 else coarse).astype(kind), self.lens.size)


def _tissue(rng: np.random.Generator, contrast: float) -> np.ndarray:
    """A tile of blotches and capillaries about the grey level 128."""
    frequencies = np.fft.fftfreq(1024)[:, None] ** 2 + np.fft.rfftfreq(1024) ** 2
    spectrum = np.fft.rfft2(rng.normal(size=(1024, 1024)))
    fine, medium, broad = (
        (field := np.fft.irfft2(spectrum * np.exp(-2 * (np.pi * sigma) ** 2 * frequencies))) / field.std()
        for sigma in (2.5, 7, 24)
    )
    capillaries = np.exp(-(((broad + 0.15 * medium.T) / 0.07) ** 2))
    pattern = 5 * fine + 6 * medium + 5 * broad.T - 22 * capillaries
    return (128 + contrast * pattern).clip(0, 255).astype(np.uint8)


def _facing(points: np.ndarray) -> np.ndarray:
    """The cosine between the surface and the way to the camera, from a picture of points before it."""
    normals = np.cross(*np.gradient(cv2.GaussianBlur(points, (5, 5), 0), axis=(0, 1)))
    lengths = np.linalg.norm(normals, axis=-1) * np.linalg.norm(points, axis=-1)
    return np.abs(np.sum(normals * points, axis=-1)) / np.maximum(lengths, 1e-30)


def _modulated(colour: np.ndarray, texture: np.ndarray) -> np.ndarray:
    return cv2.multiply(colour, cv2.cvtColor(texture, cv2.COLOR_GRAY2BGR), scale=1 / 128)
