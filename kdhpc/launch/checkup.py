"""Whether this node can run kdhpc. Each check that fails says what to change."""

import contextlib
import ctypes
import io
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kdhpc.errors import KdhpcError
from kdhpc.files import TEMPORARY_PREFIX, read_json

if TYPE_CHECKING:
    import torch

    from kdhpc.pipeline.run import Run

REBUILD = "put a torch for it in containers/pins.txt, a matching base in containers/kdhpc.def, and rebuild the image"


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: str  # ok, warning or FAILED
    text: str

    def __str__(self) -> str:
        return f"{self.verdict:8}{self.check:11}{self.text}"


class Doubt(KdhpcError):
    """It works, but badly."""


def examine(name: str, check: Callable[[], str], advice: str = "") -> Finding:
    """`advice` is for failures that the check does not explain itself."""
    try:
        return Finding(name, "ok", check())
    except KdhpcError as error:
        return Finding(name, "warning" if isinstance(error, Doubt) else "FAILED", str(error))
    except Exception as error:
        return Finding(name, "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}. {advice}")


def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def judge_driver(built: str | None, driver: tuple[int, int] | None, gpus_expected: bool) -> str:
    """`built` is torch's CUDA. A driver runs every minor release of its own major one."""
    if built is None:
        if gpus_expected:
            raise KdhpcError("This node has GPUs, but torch is built for the CPU. Use the CUDA image or a CUDA torch.")
        return "no GPU, and torch is built for the CPU"
    if driver is None:
        if gpus_expected:
            raise KdhpcError("The driver's libcuda.so.1 cannot be loaded. Run the image with `apptainer exec --nv`.")
        raise Doubt(f"No NVIDIA driver here to compare with CUDA {built}. Use --site, or run this on a GPU node.")
    if driver[0] < int(built.split(".")[0]):
        supports = f"The driver supports CUDA {driver[0]}.{driver[1]}, and torch needs {built}"
        raise KdhpcError(f"{supports}. Have the driver upgraded, or take CUDA {driver[0]}: {REBUILD}.")
    return f"the driver supports CUDA {driver[0]}.{driver[1]}, and torch uses {built}"


def check_driver() -> str:
    import torch

    from kdhpc.launch.local import gpu_count

    text = judge_driver(torch.version.cuda, _driver_cuda(), gpu_count() > 0)
    if torch.version.cuda is None:
        return text
    if not torch.cuda.is_available():
        raise KdhpcError("torch finds no GPU. Ask SLURM for one, and look at CUDA_VISIBLE_DEVICES.")
    major, minor = torch.cuda.get_device_capability()
    oldest = min(int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list())))
    if major * 10 + minor < oldest:
        raise KdhpcError(f"This torch has no code for the {torch.cuda.get_device_name()}: {REBUILD}.")
    memory = torch.cuda.get_device_properties().total_memory / 1e9
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {memory:.0f} GB each; {text}"


def check_compilers(device: "torch.device") -> str:
    """Triton builds its launchers with the C compiler and Python's headers, and torch.compile needs C++."""
    import torch

    found = []
    for variable, default, language in (("CC", "gcc", "c"), ("CXX", "g++", "c++")):
        compiler = os.environ.get(variable, default)
        command = [*compiler.split(), f"-I{sysconfig.get_path('include')}", "-fsyntax-only", "-x", language, "-"]
        problem = f"there is no {compiler}"
        if shutil.which(command[0]):
            result = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True)
            problem = f"{compiler} says: {' '.join(result.stderr.split())[:200]}" if result.returncode else ""
        if problem:
            advice = f"Install {default} and Python's headers, correct {variable}, or use the image."
            raise (KdhpcError if device.type == "cuda" else Doubt)(f"GPU jobs compile, and {problem}. {advice}")
        found.append(compiler)
    if device.type == "cuda":
        ones = torch.ones(8, device=device)
        torch.testing.assert_close(torch.compile(lambda x: x.exp().log() + 1, fullgraph=True)(ones), ones + 1)
        found.append("Triton")
    return f"{', '.join(found)} work"


def check_folder(folder: Path) -> str:
    """Outputs appear by rename, caches share parts by hard link, and results are found by symbolic link."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    action = "write files"
    try:
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=existing) as name:
            file = Path(name) / "file"
            file.write_bytes(bytes(4096))
            file = file.rename(file.with_name("renamed"))
            action = "make hard links"
            file.with_name("hard").hardlink_to(file)
            action = "make symbolic links"
            file.with_name("soft").symlink_to(file.name)
    except OSError as error:
        advice = "Choose an `output` on a shared file system, such as the cluster's scratch space."
        raise KdhpcError(f"Cannot {action} in {existing}: {error.strerror}. {advice}") from None
    return f"{folder} is usable, with {shutil.disk_usage(existing).free / 1e9:,.0f} GB free"


def check_models(run: "Run") -> str:
    """Reads each model as a job will: from its folder, with no network. Of the weights, only the headers."""
    from safetensors import safe_open
    from transformers import AutoConfig

    run.fetch()
    for model in run.models():
        folder = run.inputs.model_folder(model)
        AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=model.trust_remote_code)
        names = {file.name for file in folder.glob("*.safetensors")}
        for index in folder.glob("*.safetensors.index.json"):
            names |= set(read_json(index)["weight_map"].values())
        for name in sorted(names):
            try:
                safe_open(folder / name, "pt").keys()
            except Exception as error:
                raise KdhpcError(f"Cannot read {folder / name}: {error}. Copy or download it again.") from None
    return f"readable offline: {', '.join(str(model.model) for model in run.models())}"


def check_attention(device: "torch.device") -> str:
    """A tiny model goes through the comparison with the plain forward pass that every job starts with."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from kdhpc.model.packed import PackedModel
    from kdhpc.model.ranks import Ranks

    on_gpu = device.type == "cuda"
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    half = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    packed = PackedModel(model.to(device, half if on_gpu else torch.float32), Ranks(device=device))
    with contextlib.redirect_stdout(io.StringIO()) as said:
        packed.verify()
    if said.getvalue():  # it says only what it must do without
        raise Doubt(f"A trial {' '.join(said.getvalue().split())} Jobs will be right but slower. Use the image.")
    names = {"runs": "cuDNN attention" if on_gpu else "fused CPU attention", "flex": "FlexAttention"}
    return f"the plain forward pass is reproduced with {' and '.join(names[name] for name in packed.method.kernels)}"


def examine_software(device: "torch.device", output: Path, run: "Run | None") -> Iterator[Finding]:
    """All but the driver."""
    yield examine(
        "compilers", lambda: check_compilers(device), "Use the image, and a `node_disk` that allows programs."
    )
    yield examine("attention", lambda: check_attention(device), "Use the image, whose torch and cuDNN belong together.")
    yield examine("output", lambda: check_folder(output))
    if run is None:
        yield Finding("models", "skipped", "name a job file to check its models and its output folder")
    else:
        yield examine("models", lambda: check_models(run), "Keep models where all nodes see them: set HF_HOME.")
