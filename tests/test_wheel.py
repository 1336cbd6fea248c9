import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    """Templates, styles and scripts are left out unless pyproject.toml names them."""
    shutil.copytree(ROOT / "kdhpc", tmp_path / "kdhpc", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    [wheel] = tmp_path.glob("dist/*.whl")
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("kdhpc/**/*") if path.is_file()}
    assert files - set(zipfile.ZipFile(wheel).namelist()) == set()
