"""Check format, lint and the shape of the tree; with --format, rewrite the files instead."""

import argparse
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = Path(sys.executable).parent
CPP_SUFFIXES = (".cpp", ".h", ".cu", ".cuh")

# What each folder of src/ may include, besides itself and whatever those may include.
INCLUDES = {
    "base": [],
    "media": ["base"],
    "quant": ["base"],
    "checkpoint": ["quant"],
    "program": ["quant"],
    "models": ["checkpoint", "media", "program"],
    "hub": ["models", "text"],
    "backends/common": ["program"],
    "backends/reference": ["backends/common"],
    "backends/cpu": ["backends/common"],
    "backends/cuda": ["backends/common"],
    "backends/vulkan": ["backends/common"],
    "backends/suite": ["backends/common"],
    "offload": ["backends/common"],
    "parallel": ["program"],
    "cache": ["base"],
    "scheduler": ["cache", "program"],
    "speculation": ["scheduler"],
    "text": ["checkpoint"],
    "engine": ["hub", "offload", "parallel", "speculation", "text"]
    + ["backends/reference", "backends/cpu", "backends/cuda", "backends/vulkan"],
    "measure": ["engine", "backends/suite"],
    "api": ["engine"],
    "server": ["api"],
    "cli": ["api", "measure"],
    "c": ["api"],
    "entry": ["cli", "server", "c"],
}
MAX_FOLDER_ENTRIES = 30
UNLIMITED_FOLDERS = ("kernels", "shaders")
# The names of another program, a JSON file or a model on the Hub imply no knowledge of a family.
NOT_A_FAMILY = re.compile(r"llama[._]cpp|GPTQ|\w+\.json|(?<![\w/-])[\w-]+/[\w.-]+(?![\w/.-])")
# The operating system's headers and macros, the files through which it answers questions, and the
# environment.
SYSTEM_USE = re.compile(
    r"#include <(?:(?:sys|linux|asm|net|netinet|arpa|mach|mach-o)/.+|csignal|(?:dirent|dlfcn|fcntl"
    r"|grp|ifaddrs|io|langinfo|link|malloc|netdb|poll|pthread|pwd|sched|semaphore|signal|spawn"
    r"|termios|unistd|windows|winsock2|ws2tcpip)\.h)>"
    r"|\b(?:_WIN(?:32|64)|_MSC_VER|__(?:APPLE|MACH|MINGW\d+|GLIBC|linux|unix)__)\b"
    r'|"/(?:proc|sys|dev)/[^"]*"|\b[gs]etenv\('
)
GCC_EXTENSION = re.compile(r"\b__builtin_(?!assume|bit_cast)\w+|\b__attribute__|\b__int128|\bgnu::")


def reachable(folder: str) -> set[str]:
    return {folder}.union(*map(reachable, INCLUDES[folder]))


def folder_of(path: str) -> str | None:
    return next((folder for folder in INCLUDES if path.startswith(folder + "/")), None)


def include_faults(path: str, text: str) -> Iterator[str]:
    folder = folder_of(path.removeprefix("src/"))
    if folder is None:
        yield f"{path}: its folder is not in the table of tools/lint.py"
        return
    for header in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        if folder_of(header) not in reachable(folder):
            yield f"{path}: {folder} may not include {header}"


def system_faults(path: str, text: str) -> Iterator[str]:
    if not path.startswith("src/base/os/"):
        for use in SYSTEM_USE.findall(text):
            yield f"{path}: only base/os may call the operating system ({use})"


@functools.cache
def files_for_nvcc() -> set[str]:
    found: set[str] = set()
    unread = list((ROOT / "src").rglob("*.cu"))
    while unread:
        file = unread.pop()
        if file.exists() and str(file.relative_to(ROOT)) not in found:
            found.add(str(file.relative_to(ROOT)))
            headers = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
            unread += [ROOT / "src" / header for header in headers]
    return found


def extension_faults(path: str, text: str) -> Iterator[str]:
    if path in files_for_nvcc():
        for use in GCC_EXTENSION.findall(text):
            yield f"{path}: on Windows, nvcc gives this to Microsoft's compiler, which lacks {use}"


@functools.cache
def family_names() -> re.Pattern[str]:
    """Matches the first word of a name in the registry, also as a part of an identifier."""
    registry = (ROOT / "src/models/registry.cpp").read_text()
    words = "|".join(sorted(set(re.findall(r"FAMILY\(k([A-Z][a-z]+)", registry))))
    return re.compile(rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{words})(?![a-z])")


def family_faults(path: str, text: str) -> Iterator[str]:
    if path.startswith(("src/models/", "src/text/")):
        return
    for number, line in enumerate(text.splitlines(), 1):
        if found := family_names().search(NOT_A_FAMILY.sub("", line)):
            yield f"{path}:{number}: only models/ and text/ may name a family, such as {found[0]}"


def folder_faults(path: str) -> Iterator[str]:
    entries = [entry for entry in (ROOT / path).iterdir() if entry.name != "__pycache__"]
    if len(entries) > MAX_FOLDER_ENTRIES and Path(path).name not in UNLIMITED_FOLDERS:
        yield f"{path} has {len(entries)} entries; give it subfolders past {MAX_FOLDER_ENTRIES}"


def tree_faults(paths: list[str]) -> Iterator[str]:
    for path in (path for path in paths if "__pycache__" not in path):
        if (ROOT / path).is_dir():
            yield from folder_faults(path)
        elif path.startswith("src/"):
            text = (ROOT / path).read_text(errors="replace")
            yield from family_faults(path, text)
            if path.endswith(CPP_SUFFIXES):
                yield from include_faults(path, text)
                yield from system_faults(path, text)
                yield from extension_faults(path, text)


def tree_is_in_shape(paths: list[str]) -> bool:
    faults = list(tree_faults(paths))
    for fault in faults:
        print(fault)
    return not faults


def run(tool: str, *arguments: str) -> bool:
    done = subprocess.run([TOOLS / tool, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def sources_of(unit: Path) -> set[Path]:
    """The unit itself, and the files that a unity build joined in it."""
    joined = re.findall(r'^#include "(.+\.cpp)"', unit.read_text(), re.MULTILINE)
    return {(unit.parent / path).resolve() for path in (unit, *joined)}


def tidy(sources: list[str], build: Path, jobs: int) -> bool:
    # clang cannot read nvcc's commands, so .cu files get only the format check.
    wanted = {ROOT / path for path in sources if path.endswith(".cpp")}
    commands = json.loads((build / "compile_commands.json").read_text())
    runs: list[list[str]] = []
    for unit in sorted({Path(command["file"]).resolve() for command in commands}):
        parts = sources_of(unit) & wanted
        if parts:
            runs.append([str(unit)])
        # This one check does not look into included files.
        runs += [
            ["--checks=-*,misc-unused-using-decls", str(part)]
            for part in parts - {unit}
            if re.search(r"^using [\w:]+;", part.read_text(), re.MULTILINE)
        ]
    options = ["-p", str(build), "--quiet", "--extra-arg=-Wno-unknown-warning-option"]
    options.append(f"--config-file={ROOT / '.clang-tidy'}")
    with ThreadPoolExecutor(jobs) as pool:
        return all(list(pool.map(lambda unit: run("clang-tidy", *options, *unit), runs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", default=["ports", "src", "tests", "tools"])
    parser.add_argument("--format", action="store_true")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    files = sorted(
        str(file.relative_to(ROOT))
        for path in args.paths
        for file in (ROOT / path, *(ROOT / path).rglob("*"))
    )
    cpp = [file for file in files if file.endswith(CPP_SUFFIXES)]
    python = [file for file in files if file.endswith(".py")]
    typed = [file for file in python if "tests" not in Path(file).parts]

    if args.format:
        passed = [
            not cpp or run("clang-format", "-i", *cpp),
            not python or run("ruff", "format", *python),
            not python or run("ruff", "check", "--fix", *python),
        ]
    else:
        passed = [
            tree_is_in_shape(files),
            not cpp or run("clang-format", "--dry-run", "--Werror", *cpp),
            not python or run("ruff", "format", "--check", *python),
            not python or run("ruff", "check", *python),
            not typed or run("mypy", *typed),
            tidy(cpp, args.build.resolve(), args.jobs),
        ]
        print("lint:", "clean" if all(passed) else "failed")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
