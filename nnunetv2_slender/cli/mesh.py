"""`slender mesh`"""

import argparse
from pathlib import Path
from typing import Any

from nnunetv2_slender.cli import options
from nnunetv2_slender.cli.console import print_table, print_text
from nnunetv2_slender.errors import format_list


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "mesh",
        help="make closed surfaces from a segmentation",
        description="Make one named, coloured, closed surface for each class, in the patient's coordinates "
        "(LPS). Names and the unit come from a dataset.json, if one is at hand.",
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("segmentation", type=Path, metavar="SEGMENTATION", help="a prediction or a label, in 3D")
    add(
        "-o",
        dest="target",
        type=options.output_file,
        required=True,
        metavar="FILE",
        help="a .glb; or an .stl or .ply, which becomes FILE_CLASS for each of several classes",
    )
    add(
        "--labels",
        type=options.label_values,
        metavar="NAME=VALUE,...",
        help="the classes to mesh, by their values",
    )
    add("--threshold", type=options.not_negative, metavar="T", help="for a soft mask: above T is inside")
    add("--spacing", nargs=3, metavar=("Z", "Y", "X"), help="instead of the file's own")
    add("--unit", choices=["mm", "um", "m", "px"], help="of the spacing (the dataset's, or mm)")
    add("--no-smoothing", action="store_true", help="keep the voxels' steps")
    add(
        "--overwrite",
        action="store_true",
        help="replace files that exist, and remove those of absent classes",
    )


def run(args: argparse.Namespace) -> None:
    from nnunetv2_slender.guidance.meshes.files import format_of, mesh_paths, write_model
    from nnunetv2_slender.guidance.meshes.segmentation import read_segmentation
    from nnunetv2_slender.guidance.outputs import check_free

    format_of(args.target)
    segmentation = read_segmentation(args.segmentation, args.labels, args.threshold, args.spacing, args.unit)
    paths = mesh_paths(args.target, list(segmentation.labelling.classes))
    check_free(sorted(set(paths.values())), [args.segmentation], args.overwrite)
    model = segmentation.model(smooth=not args.no_smoothing)
    removed = write_model(model, paths)

    rows = [(s.name, f"{len(s.faces):,}", f"{s.volume:,.6g}", paths[s.name]) for s in model.surfaces]
    print_table(("Class", "Triangles", f"Volume ({model.unit}^3)", "File"), rows)
    if absent := [name for name in paths if name not in {surface.name for surface in model.surfaces}]:
        print_text(f"Note: the segmentation has no {format_list(absent)}.")
    if removed:
        print_text(f"Removed {format_list(map(str, removed))}")
    if all(name.isdecimal() for name in paths):
        print_text("Note: no dataset.json names the classes. Give, say, --labels kidney=1,tumour=2.")
    print_text(f"Wrote {len(model.surfaces)} surface(s), in LPS and {model.unit}.")
