"""The command that starts Python in a job: inside the site's image, with all that the job reads bound into it."""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from kdhpc.errors import KdhpcError
from kdhpc.plugins import plugin_source
from kdhpc.spec.site import Site

PLUGIN_FOLDER = "/kdhpc-plugins"


def image_of(site: Site) -> Path | None:
    """The site's image or, inside an image and with none named, that one."""
    inside = os.environ.get("APPTAINER_CONTAINER")
    if site.image is None:
        return Path(inside) if inside else None
    image = Path(site.image).expanduser().absolute()
    if not (inside or image.exists()):  # from inside, the host's files may be out of sight
        raise KdhpcError(
            f"The site's image {image} does not exist. Build it with containers/build, or correct `image`."
        )
    return image


def outermost(paths: Iterable[Path]) -> list[Path]:
    """The fewest binds that show all `paths`, and what links among them lead to."""
    wanted = {form for path in paths for form in (Path(os.path.abspath(path)), path.resolve())} - {Path("/")}
    return sorted(path for path in wanted if wanted.isdisjoint(path.parents))


def plugin_binds(references: Iterable[str], cwd: Path) -> dict[Path, str]:
    """Plug-ins from outside the working directory. Only their own packages go on the image's Python path: the folder
    around them may be the host's site-packages, whose torch would hide the image's."""
    binds = {}
    for reference in references:
        words, source = reference.partition(":")[0].split("."), plugin_source(reference)
        top = [source, *source.parents][len(words) - (source.name != "__init__.py")]
        if words[0] != "kdhpc" and top.parent != cwd:
            binds[top] = f"{PLUGIN_FOLDER}/{top.name}"
    return binds


def _mount(source: Path, destination: Path | str) -> str:
    if source == destination and not set(',:"') & set(str(source)):
        return f"--bind {shlex.quote(str(source))}"
    # Unlike --bind, --mount can quote: its fields are CSV.
    fields = ("type=bind", f"source={source}", f"destination={destination}")
    return "--mount " + shlex.quote(",".join('"' + field.replace('"', '""') + '"' for field in fields))


def python_command(site: Site, gpus: bool, cwd: Path, paths: Iterable[Path], plugins: Iterable[str] = ()) -> list[str]:
    """As lines of shell. With -P, a kdhpc in the working directory does not hide the installed one."""
    image = image_of(site)
    if image is None:
        return [f"{shlex.quote(sys.executable)} -P"]
    hub = [Path(os.environ[name]) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE") if name in os.environ]
    packages = plugin_binds(plugins, cwd)
    return [
        shlex.join([site.apptainer, "exec", "--no-eval", *(["--nv"] if gpus else []), *site.apptainer_options]),
        *(_mount(path, path) for path in outermost([*paths, *filter(Path.exists, hub)])),
        *(_mount(source, destination) for source, destination in packages.items()),
        *(f"--bind {shlex.quote(bind)}" for bind in site.binds),
        '--bind "$KDHPC_NODE_DISK"',
        f"--pwd {shlex.quote(str(cwd))}",
        shlex.quote(str(image)),
        *([f'env PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{PLUGIN_FOLDER}"'] if packages else []),
        "python -P -s",  # -s: no packages from the user's ~/.local
    ]
