"""Models as GLB, STL and PLY. Every format holds the patient's coordinates as they are."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from nnunetv2_slender.colours import class_colours, is_translucent
from nnunetv2_slender.errors import SlenderError, format_list
from nnunetv2_slender.guidance.meshes.model import MAX_TRIANGLES, Model, Surface
from nnunetv2_slender.guidance.outputs import staged

ENDINGS = (".glb", ".stl", ".ply")
MAX_BYTES = 60 * MAX_TRIANGLES  # STL, the largest, takes 50 a triangle.
_TRANSLUCENT = 90  # of 255
_GAMMA = 2.2  # glTF's colours are linear.


def format_of(path: Path) -> str:
    if path.suffix.lower() not in ENDINGS:
        raise SlenderError(
            f"{path} is not named as a mesh. Its ending must be one of {format_list(ENDINGS)}."
        )
    return path.suffix.lower()[1:]


def mesh_paths(path: Path, names: Sequence[str]) -> dict[str, Path]:
    """Each class's file. STL and PLY hold one nameless mesh, so there the files' names tell them apart."""
    if format_of(path) == "glb" or len(names) == 1:
        return dict.fromkeys(names, path)
    words = [re.sub(r"\W+", "_", name)[:60] for name in names]
    if len({word.casefold() for word in words}) < len(words):
        words = [f"{number}_{word}" for number, word in enumerate(words, 1)]
    return {name: path.with_stem(f"{path.stem}_{word}") for name, word in zip(names, words, strict=True)}


def write_model(model: Model, paths: dict[str, Path]) -> list[Path]:
    """Gives the files that it removed: another case's vein must not pass for this one's."""
    targets = list(dict.fromkeys(paths[surface.name] for surface in model.surfaces))
    with staged(*targets) as partials:
        for target, partial in zip(targets, partials, strict=True):
            own = [surface for surface in model.surfaces if paths[surface.name] == target]
            kind = format_of(target)
            partial.write_bytes(_glb(own, model.unit) if kind == "glb" else _single(own[0], kind))
    stale = sorted(path for path in set(paths.values()) - set(targets) if path.exists())
    for path in stale:
        path.unlink()
    return stale


def _glb(surfaces: list[Surface], unit: str) -> Any:
    scene = trimesh.Scene(metadata={"space": "LPS", "unit": unit})
    for surface in surfaces:
        material = PBRMaterial(
            name=surface.name,
            baseColorFactor=[*(np.divide(surface.colour, 255) ** _GAMMA), _alpha(surface) / 255],
            alphaMode="BLEND" if surface.is_translucent else "OPAQUE",
            metallicFactor=0,
            roughnessFactor=0.6,
        )
        visual = TextureVisuals(material=material)
        mesh = trimesh.Trimesh(
            surface.vertices, surface.faces, vertex_normals=surface.normals, visual=visual, process=False
        )
        scene.add_geometry(mesh, geom_name=surface.name)
    return scene.export(file_type="glb")


def _single(surface: Surface, kind: str) -> Any:
    colour = [*surface.colour, _alpha(surface)]
    mesh = trimesh.Trimesh(surface.vertices, surface.faces, vertex_colors=colour, process=False)
    return mesh.export(file_type=kind)


def _alpha(surface: Surface) -> int:
    return _TRANSLUCENT if surface.is_translucent else 255


def read_model(paths: Sequence[Path]) -> Model:
    """Also other programs' meshes. One without a colour of its own gets that of its name."""
    scenes = {path: _read_scene(path) for path in paths}
    shared = os.path.commonprefix([path.stem for path in paths]) if len(paths) > 1 else ""  # noqa: RUF071
    case = shared[: shared.rfind("_") + 1]  # as in case_vein.stl and case_artery.stl
    meshes = [
        (name if format_of(path) == "glb" else path.stem.removeprefix(case), mesh)
        for path, scene in scenes.items()
        for name, mesh in _placed_meshes(path, scene)
    ]
    colours = class_colours(name for name, _ in meshes)
    surfaces = [_surface(name, mesh, colours[name]) for name, mesh in meshes]
    return Model(surfaces, str(scenes[paths[0]].metadata.get("unit", "units")))


def _read_scene(path: Path) -> trimesh.Scene:
    kind = format_of(path)
    if path.stat().st_size > MAX_BYTES:
        raise SlenderError(f"{path} is past the limit of {MAX_BYTES // 10**6} MB for a mesh.")
    try:
        with path.open("rb") as file:
            return trimesh.load_scene(file, kind)
    except Exception as error:  # Parsers raise all kinds on a damaged file.
        raise SlenderError(f"Cannot read {path}. It may be damaged or cut short: {error}") from error


def _placed_meshes(path: Path, scene: trimesh.Scene) -> list[tuple[str, trimesh.Trimesh]]:
    """Editors show and change a node's name, not its mesh's. A node without one is numbered."""
    nodes = ((str(node), *scene.graph[node]) for node in sorted(scene.graph.nodes_geometry, key=str))
    meshes = [
        (str(name) if node.isdecimal() else node, mesh.copy().apply_transform(transform))
        for node, transform, name in nodes
        if isinstance(mesh := scene.geometry[name], trimesh.Trimesh) and mesh.area > 0
    ]
    if not meshes:
        raise SlenderError(f"{path} holds no triangles. It may be damaged or cut short.")
    return meshes


def _surface(name: str, mesh: Any, colour: tuple[int, int, int]) -> Surface:
    rgba = None
    if (factor := getattr(getattr(mesh.visual, "material", None), "baseColorFactor", None)) is not None:
        rgba = [*(255 * (factor[:3] / 255) ** (1 / _GAMMA)), factor[3]]
    elif mesh.visual.kind in ("vertex", "face"):
        rgba = mesh.visual.main_color
    red, green, blue, alpha = (*colour, 255) if rgba is None else (round(float(part)) for part in rgba)
    vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
    surface = Surface(name, vertices, faces, (red, green, blue), alpha < 255 or is_translucent(name))
    return replace(surface, faces=faces[:, ::-1]) if surface.volume < 0 else surface
