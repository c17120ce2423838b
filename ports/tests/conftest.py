"""These tests take what `make dist` left in dist/, and need only the tools of .env/dist."""

import os
import platform
import shutil
import sys

import pytest
from released import ROOT, Program, newest

PROGRAMS = ("lanner", "lanner.exe")


def pytest_addoption(parser):
    parser.addoption("--wine", action="store_true", help="test the Windows zip, under Wine")


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A folder outside the checkout, whose name fits in none of Windows' old code pages."""
    folder = tmp_path_factory.mktemp("release") / "Zoë's 模型 folder"
    folder.mkdir()
    return folder


@pytest.fixture(scope="session")
def released(request, home):
    """The archive's command, with an empty cache of its own."""
    wine = request.config.getoption("--wine")
    names = {"win32": "windows-x86_64-msvc.zip", "darwin": "macos-arm64.tar.gz"}
    own = names.get(sys.platform, f"linux-{platform.machine()}.tar.gz")
    archive = newest(f"lanner-*-{'windows-x86_64.zip' if wine else own}")
    shutil.unpack_archive(archive, home, filter=None if archive.suffix == ".zip" else "data")
    (program,) = (file for file in home.glob("lanner-*/bin/*") if file.name in PROGRAMS)
    variables = {name: value for name, value in os.environ.items() if "_CACHE" not in name}
    variables |= {"HF_HOME": str(home / "cache"), "LC_ALL": "C.UTF-8"}
    return Program(["wine", program] if wine else [program], variables)


@pytest.fixture(scope="session")
def built():
    """The command that `make` built for this machine."""
    return Program([ROOT / "build/bin/lanner"], os.environ)
