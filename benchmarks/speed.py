"""Time our networks and commands against stock nnU-Net's, side by side, on the CPU or on CUDA.

python benchmarks/speed.py [networks] [nnunet] [light] [contention] [files] [slender]

The first part needs only torch, dynamic-network-architectures and MONAI. Leave the machine idle.
"""

import argparse
import importlib

PARTS = ["networks", "nnunet", "light", "contention", "files", "slender"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=f"of {PARTS} (all)")
    for part in parser.parse_args().parts:
        importlib.import_module(f"timing.{part}").main()
        print()


if __name__ == "__main__":
    main()
