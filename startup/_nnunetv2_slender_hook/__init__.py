"""Adds this folder to those that nnU-Net scans for trainers.

Runs at every start of Python, so it imports only what is loaded already. It stands apart from the
package so that Python still starts cleanly when an editable checkout has been moved or broken.
"""

import os

_here = os.path.dirname(__file__)  # noqa: PTH120 (importing pathlib would take milliseconds)
_folders = [folder for folder in os.environ.get("nnUNet_extTrainer", "").split(os.pathsep) if folder]
if _here not in _folders:
    # Last, so that the user's own trainers win.
    os.environ["nnUNet_extTrainer"] = os.pathsep.join([*_folders, _here])
