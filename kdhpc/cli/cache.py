"""`kdhpc cache`: the commands that describe, verify, import and export a finished cache."""

import json
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from kdhpc.errors import printable

app = typer.Typer(help="Look after a cache.", no_args_is_help=True, rich_markup_mode=None)

Format = StrEnum("Format", "npz deepspec")
Dialect = StrEnum("Dialect", "logprobs logits")
Split = StrEnum("Split", "train eval")
CachePath = Annotated[Path, typer.Argument(help="A finished cache, such as OUTPUT/cache.")]
Destination = Annotated[Path, typer.Argument(help="A new folder.")]


@app.command()
def info(path: CachePath, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show its size, contents and origin, and the probability mass that it keeps."""
    from kdhpc.cache.format import summarise

    summary = summarise(path)
    text = "\n".join(f"{label:<9} {line}" for label, line in _lines(summary))
    print(json.dumps(summary, indent=1) if as_json else printable(text))


@app.command()
def verify(path: CachePath) -> None:
    """Check every byte. The next run of its job redoes the damaged parts alone."""
    from kdhpc.cache.format import verify

    print(printable(verify(path)))


@app.command("import")
def import_(
    source: Annotated[Path, typer.Argument(help="A folder of top-k .npz files, or a DeepSpec cache of version 2.")],
    destination: Destination,
    teacher: Annotated[
        str | None,
        typer.Option(help="The model that wrote it: a hub name or a folder. Adds its tokenizer and DeepSpec's head."),
    ] = None,
    eval_fraction: Annotated[float, typer.Option(min=0, max=1, help="The share of prompts to hold out.")] = 0.05,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the teacher's own code.")] = False,
) -> None:
    """Make a cache from another tool's files. A job trains from it with `cache: {path: DESTINATION}`."""
    from kdhpc.cache.other_formats import DEEPSPEC_INDEX, NamedTeacher, import_cache
    from kdhpc.pipeline.inputs import Inputs
    from kdhpc.spec.sections import ModelSettings

    named = None
    if teacher is not None:
        with tempfile.TemporaryDirectory() as scratch:
            inputs, model = Inputs(Path(scratch)), ModelSettings(model=teacher)
            if (source / DEEPSPEC_INDEX).exists():
                inputs.fetch(model)
            named = NamedTeacher(teacher, inputs.model_folder(model), inputs.revision(model), trust_remote_code)
    import_cache(source, destination, named, eval_fraction)
    info(destination)


@app.command()
def export(
    source: CachePath,
    destination: Destination,
    kind: Annotated[Format, typer.Option("--format", help="The other tool's format.")],
    split: Annotated[Split | None, typer.Option(help="Only this split. By default, both.")] = None,
    dialect: Annotated[Dialect | None, typer.Option(help="For npz. By default logprobs, where it can be.")] = None,
    model: Annotated[str | None, typer.Option(help="For deepspec: the teacher's name as its trainer has it.")] = None,
) -> None:
    """Write it in another tool's format, one sample for each path."""
    from kdhpc.cache.other_formats import export_cache

    count = export_cache(source, destination, kind, split, dialect and dialect.value, model)
    print(printable(f"Wrote {count:,} samples to {destination}."))


def _lines(summary: dict[str, Any]) -> list[tuple[str, str]]:
    origin, contents = summary["origin"], summary["contents"]
    about = [f"{key} {origin[key]}" for key in ("revision", "dtype", "precision") if origin.get(key)]
    if "fp8_kl" in origin:
        about.append(f"KL to 16 bits {origin['fp8_kl']:.3g}")
    if "imported" in origin:
        about.append(f"imported from {origin['imported']}")
    size = summary["part_bytes"] + summary["corpus_bytes"]
    lines = [
        ("teacher", ", ".join([origin["model"] or "not named", *about])),
        ("made", f"{summary['made']['time']} by kdhpc {summary['made']['versions'].get('kdhpc', '')}"),
        ("corpus", f"{summary['conversations']:,} conversations ({summary['eval_conversations']:,} in eval)"),
        ("", f"{summary['tokens']:,} tokens, {summary['targets']:,} supervised"),
        ("size", f"{decimal(size)}, {size / summary['tokens']:,.1f} bytes a token"),
        ("", f"{summary['parts']:,} parts of {decimal(summary['part_bytes'])} in all"),
        ("top-k", f"at most {contents['top_k']}, with p >= {contents['min_p']:g}" if summary["entries"] else "none"),
    ]
    for kept in summary["kept"]:
        mass = "unknown: there is no normaliser"
        if kept["mass"] is not None:
            mass = f"{kept['mass']:.3%} on average, {kept['least_mass']:.1%} at least"
        lines.append(("", f"temperature {kept['temperature']:g}: {kept['entries']:.1f} a target, mass kept {mass}"))
    if summary["kept"] and summary["sampled_conversations"] < summary["conversations"]:
        lines.append(("", f"(in a sample of {summary['sampled_conversations']:,} conversations)"))
    states = [f"layers {contents['layers']} in {contents['layer_dtype']}"] if contents["layers"] else []
    if contents["last_hidden"]:
        states.append(f"the last hidden state {'and' if summary['head'] else 'without'} the head")
    lines.append(("states", f"{'; '.join(states)}; at {contents['positions']} positions" if states else "none"))
    if summary["surplus"]:
        held = f"the targets of {summary['surplus']:,} conversations that are not in its corpus"
        lines.append(("surplus", f"{held}. Run the job that made it again, which removes them without the teacher."))
    return lines + [("damaged", name) for name in summary["damaged"]]
