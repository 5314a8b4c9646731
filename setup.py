"""Installs `startup/` at the top of site-packages, which pyproject.toml cannot express."""

import shutil

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithStartupHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable build throws build_lib away and packs install_lib instead.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        shutil.copytree("startup", root, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


setup(cmdclass={"build_py": BuildWithStartupHook})
