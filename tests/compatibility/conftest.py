from dataclasses import dataclass
from pathlib import Path

import pytest

from compatibility.scenario import create_project, run_other_commands


@dataclass(frozen=True)
class SharedProject:
    root: Path
    results: dict


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory, spark):
    """A project that the current code has created, with the --json result of every command."""
    directory = tmp_path_factory.mktemp("compatibility")
    results = create_project(directory)
    root = directory / "project"
    return SharedProject(root, results | run_other_commands(root))
