"""The scripts, the wheel and a git install all do the same job, from any folder."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.support import ROOT, TINY, prose, python, weights_of


def chain(folder, run):
    folder.mkdir()
    (folder / "input.txt").write_text(prose())
    run(folder, "preprocess", "--input", "input.txt")
    run(folder, "train", *TINY)
    return run(folder, "sample", "--seed", "1").stdout, weights_of(folder / "models/output_0")


@pytest.fixture(scope="module")
def from_scripts(tmp_path_factory):
    def run(folder, command, *flags):
        return python(ROOT / f"{command}.py", *flags, cwd=folder, env={"PYTHONPATH": ""})

    return chain(tmp_path_factory.mktemp("scripts") / "work", run)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(from_scripts, tmp_path, source):
    project, target = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "rnnlm", project / "rnnlm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", project)
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.org"
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            subprocess.run(["git", *step], cwd=project, check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    python("-m", "pip", "install", *offline, "--target", target, requirement)
    shutil.rmtree(project)

    def run(folder, *arguments):
        return python(target / "bin/rnnlm", *arguments, cwd=folder, env={"PYTHONPATH": str(target)})

    text, weights = chain(tmp_path / "work", run)
    assert list(target.glob("rnnlm/kernels/__pycache__/*.nbi")), "the checkout ran instead"
    assert text == from_scripts[0]
    np.testing.assert_array_equal(weights, from_scripts[1])
