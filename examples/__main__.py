"""Copies the examples into a new folder, in which to run and edit them."""

import argparse
import shutil
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m rlcore.examples", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("examples"))
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")
    shutil.copytree(Path(__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__", "__main__.py"))
    print(f"Try: python {folder / 'multiagent' / 'mappo_ippo.py'}")
