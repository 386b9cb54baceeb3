"""What a first build meets on Windows, on macOS and with Vulkan's tools, as far as it can be staged on Linux."""

import hashlib
import io
import ntpath
import os
import re
import tarfile
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from harness import dspark
from keeping import KEPT

from dspark.runtime import paths
from dspark.runtime.engine import gpu_build, gpu_toolchain, toolchain, web_app
from dspark.runtime.engine.build import MACOS_FLAGS, PATCHED_FLAGS
from dspark.runtime.engine.cmake import compile_tree
from dspark.runtime.engine.source import update_tree
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend
from dspark.runtime.progress import SILENT, Reporter

WINDOWS_LIMIT = 259
HEADER = "cmake_minimum_required(VERSION 3.21)\n"
ENTRY = "void wWinMainCRTStartup(void) {}\nvoid mainCRTStartup(void) {}\n"
NO_TRIAL_LINKS = "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def offered(tmp_path, monkeypatch):
    """An archive in pip's only index. Like llama.cpp's on Windows, it has a path that this system cannot create."""
    (archive := tmp_path / "index/small-1.tar.gz").parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        for name in ("main.c", f"ui/apps/chat/src/{'x' * 300}.svelte"):
            tar.addfile(tarfile.TarInfo(f"small-1/engine/{name}"), io.BytesIO())
    pin = f'size = 1\nsha256 = "{hashlib.sha256(archive.read_bytes()).hexdigest()}"\n[checkpoints]\n'
    write(tmp_path, {"lock": f'[engine]\npackage = "small"\nversion = "1"\nfolder = "engine"\nlicence = "MIT"\n{pin}'})
    for name, value in (("DSPARK_LOCK", "lock"), ("DSPARK_HOME", "home"), ("PIP_FIND_LINKS", "index")):
        monkeypatch.setenv(name, str(tmp_path / value))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    return archive


def test_paths_that_are_too_long_are_never_unpacked(offered, tmp_path):
    update_tree(tmp_path / "source", is_patched=False)
    assert os.listdir(tmp_path / "source") == ["main.c"]
    assert set(os.listdir(paths.stored("sources"))) - {"download.lock"} == {offered.name}


def test_an_archive_that_arrives_changed_is_not_kept(offered, tmp_path):
    offered.write_bytes(offered.read_bytes() + b"\0")
    with pytest.raises(DsparkError, match="(?s)Expected sha256.*the pin may be wrong"):
        update_tree(tmp_path / "source", is_patched=False)
    assert not (paths.stored("sources") / offered.name).exists()


def test_the_source_fits_in_the_home_of_a_windows_user_with_a_long_name(patched):
    home = PureWindowsPath("C:/Users", "n" * 50, "AppData/Local/dspark/Cache")
    tree = home / "engines/dspark-vulkan-0123456789ab.work/source.partial"
    assert max(len(str(tree / file.relative_to(patched))) for file in patched.rglob("*")) <= WINDOWS_LIMIT


def test_an_inner_cmake_finds_ninja_when_the_path_has_none(tmp_path, monkeypatch):
    outer = 'project(outer NONE)\ninclude(ExternalProject)\nExternalProject_Add(inner INSTALL_COMMAND ""'
    outer += " SOURCE_DIR ${CMAKE_SOURCE_DIR}/inner BINARY_DIR ${CMAKE_BINARY_DIR}/bin)\n"
    inner = "project(inner NONE)\nadd_custom_target(made ALL ${CMAKE_COMMAND} -E touch made)\n"
    write(tmp_path / "source", {"CMakeLists.txt": HEADER + outer, "inner/CMakeLists.txt": HEADER + inner})
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert (compile_tree(tmp_path, [], ["inner"], tmp_path / "log") / "made").is_file()


def test_a_build_for_macos_has_no_blas_and_finds_its_libraries_beside_it(patched, tmp_path):
    """CMake writes the commands for a Mac. Only the step that would read the web app's sources is run."""
    (tmp_path / "source").symlink_to(patched)
    as_on_a_mac = ["-DCMAKE_SYSTEM_NAME=Darwin", "-DCMAKE_SYSTEM_VERSION=24", "-DCMAKE_INSTALL_NAME_TOOL=true"]
    as_on_a_mac += ["-DCMAKE_SYSTEM_PROCESSOR=x86_64", NO_TRIAL_LINKS]
    compile_tree(tmp_path, [*PATCHED_FLAGS, *MACOS_FLAGS, *as_on_a_mac], ["llama-ui-assets"], tmp_path / "log")
    commands = (tmp_path / "build/build.ninja").read_text()
    assert "libggml-cpu.dylib" in commands and "ggml-blas" not in commands
    assert set(re.findall(r"-rpath,(\S+)", commands)) == {"@loader_path"}


def test_zig_puts_the_manifest_into_a_windows_program(patched, tmp_path, monkeypatch):
    project = "project(small C)\ninclude(cmake/win-app.cmake)\nadd_executable(program main.c)\n"
    project += "llama_add_app_manifest(program)\n"
    write(tree := tmp_path / "模型 é/source", {"CMakeLists.txt": HEADER + project, "main.c": ENTRY})
    for name in ("cmake/win-app.cmake", "common/win-app.manifest"):
        write(tree, {name: (patched / name).read_text()})
    # Zig takes a minute to compile its own resource compiler, so its cache lasts.
    (cache := KEPT.with_name("zig-cache")).mkdir(exist_ok=True)
    (tree.parent / "zig").symlink_to(cache, target_is_directory=True)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    # Without the C library, which Zig would first compile for minutes.
    for_windows = ["-DCMAKE_C_FLAGS=--target=x86_64-windows-gnu -O2 -nostdlib", "-DCMAKE_C_STANDARD_LIBRARIES="]
    for_windows += ["-DCMAKE_SYSTEM_NAME=Windows", NO_TRIAL_LINKS]
    compile_tree(tree.parent, [*toolchain.compiler_flags(SILENT), *for_windows], ["program"], tmp_path / "log")
    assert b">UTF-8</activeCodePage>" in (tree.parent / "build/program.exe").read_bytes()


@pytest.mark.parametrize(("program", "is_used"), [("cl", False), ("clang++", False), ("g++", True)])
def test_windows_prefers_zig_to_every_compiler_but_mingws(tmp_path, monkeypatch, program, is_used):
    (tmp_path / program).touch(0o755)
    monkeypatch.setattr(toolchain, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert bool(toolchain.system_compiler()) == is_used
    monkeypatch.setenv("CXX", program)
    assert toolchain.system_compiler() == str(tmp_path / program)


@pytest.mark.parametrize(
    ("folder", "spelling"), [(r"C:\Users\Zoë", r"\\?\C:\Users\Zoë"), (r"\\host\homes\zoe", r"\\?\UNC\host\homes\zoe")]
)
def test_the_chat_app_is_unpacked_past_windows_limit(monkeypatch, folder, spelling):
    monkeypatch.setattr(web_app, "os", SimpleNamespace(name="nt", path=ntpath))
    assert str(web_app._of_any_length(Path(folder))) == spelling


@pytest.mark.parametrize("folder", ["share/cmake/SPIRV-Headers", "lib/cmake", "cmake"])
def test_the_spirv_headers_are_found_in_each_layout(tmp_path, monkeypatch, folder):
    write(tmp_path, {f"{folder}/SPIRV-HeadersConfig.cmake": ""})
    monkeypatch.setenv("CMAKE_PREFIX_PATH", str(tmp_path))
    assert f"-DSPIRV-Headers_DIR={tmp_path / folder}" in gpu_toolchain.tool_flags(Backend.vulkan)


@pytest.mark.parametrize("is_old", [True, False])
def test_a_glslc_without_integer_dot_products_is_reported(tmp_path, monkeypatch, is_old):
    complaint = "echo \"<stdin>:2: error: '#extension' : extension not supported: GL_EXT_integer_dot_product\" >&2"
    write(tmp_path, {"bin/glslc": f"#!/bin/sh\n{complaint}\nexit 1\n" if is_old else "#!/bin/sh\n"})
    (tmp_path / "bin/glslc").chmod(0o755)
    monkeypatch.setenv("CMAKE_PREFIX_PATH", str(tmp_path))
    assert ("cannot compile integer dot products" in dspark("doctor", "--all").stdout) == is_old

    notes, reporter = [], Reporter()
    monkeypatch.setattr(reporter, "note", notes.append)
    monkeypatch.setattr(gpu_toolchain, "tools_for", lambda backend: [])
    monkeypatch.setattr(gpu_build, "has_module", lambda *_: False)
    monkeypatch.setattr(gpu_build, "build", lambda *_: tmp_path)
    with pytest.raises(DsparkError, match="cannot load a GPU backend"):  # so that nothing is compiled
        gpu_build.build_for_gpu(Backend.vulkan, reporter=reporter)
    assert ("conda-forge's shaderc" in "".join(notes)) == is_old
