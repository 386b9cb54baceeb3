"""Getting, patching and caching the engine. A one-file project stands in for llama.cpp where a build is needed."""

import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from harness import DSPARK, dspark, refusal, wait_for

from dspark.cli.commands import storage
from dspark.runtime import paths
from dspark.runtime.engine import background, cmake, gpu_toolchain
from dspark.runtime.engine.build import QUANTIZE, build, engine_folder, work_folder
from dspark.runtime.engine.gpu_build import MODULES_IN_WHEEL, build_for_gpu, gpu_work_folder
from dspark.runtime.engine.source import overlay_files, patch_series, patch_source
from dspark.runtime.errors import DsparkError
from dspark.runtime.host.backends import Backend, has_module
from dspark.runtime.placement.backend import require_no_long_build
from dspark.runtime.progress import SILENT

PROJECT = {
    "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(small C)\n"
    "set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)\n"
    "add_executable(llama-server main.c other.c)\nadd_executable(llama-quantize main.c)\n"
    "set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)\nadd_library(ggml-vulkan MODULE module.c)\n"
    "add_library(ggml-base MODULE module.c)\nadd_dependencies(llama-server ggml-base)\n",
    "module.c": "int module;\n",
    "other.c": "int other;\n",
    "main.c": "int main(void) {\n    return 0;\n}\n",
    "LICENSE": "MIT",
    "licenses/OTHER": "MIT",
}
PATCH = "--- a/main.c\n+++ b/main.c\n@@ -1,3 +1,3 @@\n int main(void) {\n-    return %d;\n+    return %s;\n }\n"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Already downloaded, in a home with no engine."""
    monkeypatch.delenv("DSPARK_ENGINE", raising=False)
    monkeypatch.setenv("DSPARK_HOME", str(tmp_path / "模型 é test"))
    archive = paths.stored("sources") / "llama-cpp-python-0.3.38.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        for name, text in PROJECT.items():
            member = tarfile.TarInfo(f"top/vendor/llama.cpp/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    (tmp_path / "models.lock").write_text(re.sub('\nsha256 = ".*"', f'\nsha256 = "{digest}"', paths.LOCK.read_text()))
    monkeypatch.setenv("DSPARK_LOCK", str(tmp_path / "models.lock"))
    return archive


@pytest.fixture
def patch(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "PATCHES", tmp_path / "patches")
    (tmp_path / "patches/series").mkdir(parents=True)
    return tmp_path / "patches/series/0001-exit.patch"


def exit_code(engine):
    return subprocess.run([engine / "llama-server"], check=False).returncode


def test_builds_are_cached_by_what_went_into_them(patch, archive):
    patch.write_text(PATCH % (0, 3))
    first = build()
    patch.write_text(PATCH % (0, 4))
    assert [exit_code(engine) for engine in (first, build(), build(stock=True))] == [3, 4, 0]
    assert (first / "LICENSE").is_file()

    archive.unlink()
    patch.write_text(PATCH % (0, 3))
    assert build() == first


def test_a_patch_that_does_not_apply_is_named(patch):
    patch.write_text(PATCH % (9, 3))
    with pytest.raises(DsparkError, match="0001-exit.patch does not apply"):
        build()


def test_a_compile_error_names_the_log(patch):
    patch.write_text(PATCH % (0, "undeclared_name"))
    with pytest.raises(DsparkError, match="undeclared_name") as caught:
        build()
    assert "undeclared_name" in Path(re.search(r"log is (.*\.log)", caught.value.remedy)[1]).read_text()


def test_two_builds_at_once_compile_once(archive):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*DSPARK, "build", "--stock"], **pipes) for _ in range(2)]
    (first, first_notes), (second, second_notes) = (process.communicate() for process in processes)
    assert first == second
    assert exit_code(Path(first.strip())) == 0
    assert (first_notes + second_notes).count("Compiling the engine") == 1


def test_an_archive_with_another_hash_is_not_built(archive, monkeypatch):
    archive.write_bytes(archive.read_bytes() + b"\0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert "with its pinned hash" in refusal("build", "--stock")


def compiled():
    """The objects of the latest build."""
    return sorted(re.findall(r"Building C object CMakeFiles/(\S+)", work_folder(False).with_suffix(".log").read_text()))


def test_an_upgrade_compiles_only_what_changed(patch):
    patch.write_text(PATCH % (0, 3))
    build()
    assert compiled() == ["ggml-base.dir/module.c.o", "llama-server.dir/main.c.o", "llama-server.dir/other.c.o"]
    patch.write_text(PATCH % (0, 4))
    assert exit_code(build()) == 4
    assert compiled() == ["llama-server.dir/main.c.o"]


def test_a_tool_is_built_when_asked_for_and_from_its_own_release(patch):
    for code in (3, 4):
        patch.write_text(PATCH % (0, code))
        assert not (build() / QUANTIZE).exists()
        assert subprocess.run([build(tools=[QUANTIZE]) / QUANTIZE], check=False).returncode == code
        assert compiled() == ["llama-quantize.dir/main.c.o"]


def test_the_engine_compiles_beside_a_slow_block_only(patch, monkeypatch):
    patch.write_text(PATCH % (0, 3))
    monkeypatch.setattr(background, "DELAY_SECONDS", 600)
    with background.building_in_background(SILENT):
        pass
    assert not work_folder(False).exists()

    monkeypatch.setattr(background, "DELAY_SECONDS", 0)
    with background.building_in_background(SILENT):
        wait_for((engine_folder(False) / "llama-server").exists)


def test_an_error_stops_the_build_beside_it_and_the_next_build_goes_on(patch, tmp_path, monkeypatch):
    os.mkfifo(header := tmp_path / "never.h")  # reading it waits for ever
    patch.write_text(PATCH.replace("1,3 @@\n", f'1,4 @@\n+#include "{header}"\n') % (0, 3))
    monkeypatch.setattr(background, "DELAY_SECONDS", 0)
    monkeypatch.setattr(cmake, "compile_jobs", lambda: 2)
    with pytest.raises(KeyError), background.building_in_background(SILENT):
        wait_for(lambda: work_folder(False).with_suffix(".log").exists() and compiled())
        raise KeyError
    assert not engine_folder(False).exists()

    header.unlink()
    header.touch()
    assert exit_code(build()) == 3
    assert compiled() == ["llama-server.dir/main.c.o"]


def test_an_error_does_not_wait_for_another_process_s_build(patch, monkeypatch):
    patch.write_text(PATCH % (0, 3))
    monkeypatch.setattr(background, "DELAY_SECONDS", 0)
    notes = []
    with (
        FileLock(work_folder(False).with_suffix(".lock")),
        pytest.raises(KeyError),
        background.building_in_background(SimpleNamespace(note=notes.append)),
    ):
        wait_for(lambda: notes)
        raise KeyError
    assert "Waiting for another" in notes[0] and not work_folder(False).exists()


def test_without_a_compiler_zig_builds(archive):
    result = dspark("build", "--stock", env=os.environ | {"PATH": "", "CXX": "", "CC": ""})
    assert "No C++ compiler" in result.stderr
    assert exit_code(Path(result.stdout.strip())) == 0


def test_a_compiler_that_cannot_be_had_is_named(archive):
    assert "ziglang" in refusal("build", env=os.environ | {"PATH": "", "CXX": "", "PIP_NO_INDEX": "1"})
    assert "CXX=no-such is none" in refusal("build", env=os.environ | {"CXX": "no-such"})


def test_a_platform_wheels_engine_needs_no_build(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "ENGINE", tmp_path)
    (tmp_path / "llama-server").touch()
    assert build(tools=[QUANTIZE]) == tmp_path != build(stock=True)


@pytest.fixture
def no_tools_needed(patch, monkeypatch):
    monkeypatch.setattr(gpu_toolchain, "tools_for", lambda backend: [])


def test_a_gpus_engine_is_the_cpus_with_one_more_library(archive, no_tools_needed):
    on_cpu, on_gpu = build(), build_for_gpu(Backend.vulkan)
    assert set(os.listdir(on_gpu)) == {*os.listdir(on_cpu), "libggml-vulkan.so"}
    assert not has_module(on_cpu, Backend.vulkan)
    assert "main.c" not in gpu_work_folder(Backend.vulkan).with_suffix(".log").read_text()
    storage.clean(yes=True)
    assert exit_code(on_gpu) == 0


def test_a_wheels_gpu_library_needs_no_tools_and_stays_away_from_the_cpus_engine(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "ENGINE", wheel := tmp_path / "wheel")
    for name in ("llama-server", "libggml-base.so", f"{MODULES_IN_WHEEL}/libggml-vulkan.so", "ui/index.html"):
        (wheel / name).parent.mkdir(exist_ok=True)
        (wheel / name).touch()
    monkeypatch.setenv("CXX", "no-such")

    require_no_long_build(Backend.vulkan)
    assert set(os.listdir(build_for_gpu(Backend.vulkan))) == {"llama-server", "libggml-base.so", "libggml-vulkan.so"}
    assert not has_module(build(), Backend.vulkan)
    for backend, stock in ((Backend.cuda, False), (Backend.vulkan, True)):
        with pytest.raises(DsparkError, match="needs: C.. compiler"):
            require_no_long_build(backend, stock)


def test_auto_does_not_compile_a_failed_backend_at_every_start(archive, no_tools_needed):
    for retries, message in (
        (False, "did not compile.\n"),
        (False, "when it was last tried"),
        (True, "did not compile.\n"),
    ):
        with pytest.raises(DsparkError, match=message):
            build_for_gpu(Backend.cuda, retries=retries)  # the project has no such target


def test_a_backend_of_another_system(archive):
    assert "only on macOS" in refusal("build", "--backend", "metal")


def test_the_overlay_replaces_no_upstream_file(upstream):
    names = [file.relative_to(paths.PATCHES / "overlay") for file in overlay_files()]
    assert names
    assert not [name for name in names if (upstream / name).exists() or "dspark" not in str(name)]


@pytest.mark.skipif(not shutil.which("git"), reason="compares with git")
def test_the_series_applies_as_git_would_apply_it(upstream, tmp_path):
    touched = {
        name for file in patch_series() for name in re.findall(r"^\+\+\+ b/(.*)", file.read_text(), re.MULTILINE)
    }
    for tree in ("ours", "git"):
        for name in touched:
            (tmp_path / tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(upstream / name, tmp_path / tree / name)
    patch_source(tmp_path / "ours")
    environment = os.environ | {"GIT_CEILING_DIRECTORIES": str(tmp_path)}
    subprocess.run(["git", "apply", *patch_series()], cwd=tmp_path / "git", env=environment, check=True)
    for name in touched:
        assert (
            (upstream / name).read_bytes()
            != (tmp_path / "ours" / name).read_bytes()
            == (tmp_path / "git" / name).read_bytes()
        )


def test_build_prints_the_engine_folder(engine):
    assert Path(dspark("build").stdout.strip()).resolve() == engine
