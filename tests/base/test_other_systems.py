"""base/os compiles for each system. `make windows`, `make macos` and `make arm` build the rest."""

import sys

import pytest
from packaging_support import BUILD_ENVIRONMENT, ROOT, run

WINDOWS = ["-DNOMINMAX", "-DWIN32_LEAN_AND_MEAN"]


@pytest.mark.parametrize(
    ("target", "files", "options"),
    [
        ("x86_64-windows-gnu", ["windows"], WINDOWS),
        ("aarch64-macos.14.0", ["macos", "posix"], []),
        ("aarch64-linux-gnu.2.28", ["linux", "posix"], []),
    ],
)
def test_it_compiles(target, files, options, tmp_path):
    # Of the environment's headers, only these are the same for every system.
    (tmp_path / "fmt").symlink_to(BUILD_ENVIRONMENT / "include/fmt")
    unit = tmp_path / "unit.cpp"
    unit.write_text("".join(f'#include "base/os/{name}.cpp"\n' for name in files))
    run(
        *[sys.executable, "-m", "ziglang", "c++", "-target", target, "-std=c++20", "-g0", *options],
        *["-Wall", "-Werror", "-Wno-nullability-completeness", "-I", ROOT / "src", "-I", tmp_path],
        *["-c", unit, "-o", tmp_path / "unit.o"],
        variables={
            "ZIG_GLOBAL_CACHE_DIR": tmp_path / "cache",
            "ZIG_LOCAL_CACHE_DIR": tmp_path / "cache",
        },
    )
