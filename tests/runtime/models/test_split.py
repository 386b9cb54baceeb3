"""A GGUF model in several files counts as it would in one."""

import shutil

import gguf
import pytest
import tiny
from harness import dspark

from dspark.cli.commands.description import describe
from dspark.convert.conversion import convert
from dspark.runtime.errors import DsparkError
from dspark.runtime.modelfile.footprint import bytes_per_step
from dspark.runtime.settings.run import run_settings


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    tiny.write_target(folder / "plain")
    convert(folder / "plain", folder / "m.gguf", "f16")
    return folder / "m.gguf"


@pytest.fixture
def parts(whole, tmp_path):
    """The first holds no tensor."""
    (folder := tmp_path / "split").mkdir()
    reader = gguf.GGUFReader(whole)
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=16, small_first_shard=True)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.iterdir())


def described(path):
    return describe(run_settings(str(path)))


def test_it_counts_whole_by_its_first_part_its_folder_or_a_link(whole, parts, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(parts[0])
    expected = described(whole)
    for found in map(described, (parts[0], parts[0].parent, link)):
        assert found.weights.bytes == sum(part.stat().st_size for part in parts)
        assert found.weights.parameters == expected.weights.parameters
        assert found.weights.bits_per_weight == expected.weights.bits_per_weight
        assert found.memory.full_bytes == pytest.approx(expected.memory.full_bytes, abs=1000)
    assert bytes_per_step(parts[0]) == bytes_per_step(whole)


def test_it_answers_as_the_whole_file_does(engine, whole, parts, tmp_path):
    (link := tmp_path / "link.gguf").symlink_to(parts[0])
    flags = ("-p", "Hi", "--max-tokens", 4, "--seed", 3, "--threads", 1)
    assert dspark("chat", link, *flags).stdout == dspark("chat", whole, *flags).stdout


def test_a_later_a_renamed_a_cut_and_a_missing_part_are_named(parts, tmp_path):
    with pytest.raises(DsparkError, match=f"is part 2 .*\nPass the first: .*{parts[0].name}"):
        described(parts[1])
    with pytest.raises(DsparkError, match="has been renamed"):
        described(shutil.copy(parts[1], tmp_path / "mine.gguf"))
    parts[2].write_bytes(parts[2].read_bytes()[:10_000])
    with pytest.raises(DsparkError, match=f"{parts[2].name} is cut short"):
        described(parts[0])
    parts[2].unlink()
    with pytest.raises(DsparkError, match=f"lacks {parts[2].name}"):
        described(parts[0])
