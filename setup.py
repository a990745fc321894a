"""Ships examples/ as rlcore.examples. pyproject.toml cannot add a folder to the packages that it finds."""

from setuptools import find_packages, setup

EXAMPLES = ["rlcore.examples", "rlcore.examples.harness", "rlcore.examples.multiagent"]

setup(packages=[*find_packages(include=["rlcore*"]), *EXAMPLES], package_dir={"rlcore.examples": "examples"})
