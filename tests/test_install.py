"""A wheel holds the whole program, and it runs away from the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_has_every_file_and_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "lmprep", source / "lmprep", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {str(p.relative_to(source)) for p in source.glob("lmprep/**/*") if p.is_file()}
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
    ]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert files <= set(wheel.namelist())
        wheel.extractall(site)

    def python(*words):  # the working directory comes first on the import path
        return subprocess.check_output([sys.executable, *words], cwd=site, text=True)

    assert python("-c", "import lmprep; print(lmprep.__file__)").startswith(str(site))
    result = json.loads(
        python("-m", "lmprep", "demo", tmp_path / "demo", "--max-tokens", "20k", "--json")
    )
    assert result["sample"].startswith("Return the")
    for name in ("code", "prose"):
        assert result["eval_after"][name]["loss"] < result["eval_before"][name]["loss"] - 1
