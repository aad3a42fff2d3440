"""Build a conda environment with py-rattler, for machines that have only Python.

Usage: create_environment.py environment.yml PREFIX
"""

import asyncio
import os
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, install, solve


async def create_environment(specification: Path, prefix: Path) -> None:
    environment = yaml.safe_load(specification.read_text())
    records = await solve(
        environment["channels"],
        environment["dependencies"],
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]), Path(sys.argv[2])))
    os._exit(0)  # rattler's threads can abort a normal interpreter shutdown
