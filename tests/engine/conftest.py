from types import SimpleNamespace

import pytest
import tiny
from api_calls import Apis
from engine_replies import replies  # noqa: F401
from engine_text import Vocabulary, text_library  # noqa: F401
from scripted import minicpm5_2b_template, write_scripted

from dspark.convert.conversion import convert


@pytest.fixture(scope="session")
def scripted(upstream, tmp_path_factory):
    """The model that says its lines, with MiniCPM5-2B's template."""
    folder, template = tmp_path_factory.mktemp("scripted"), minicpm5_2b_template(upstream)
    ids = write_scripted(folder, template)
    convert(folder, folder / "model.gguf", "q8_0")
    return SimpleNamespace(model=folder / "model.gguf", ids=ids, template=template)


@pytest.fixture(scope="session")
def ordinary(small, tmp_path_factory):
    """The small target, drafted by an ordinary model of one layer. Read only."""
    folder = tmp_path_factory.mktemp("ordinary")
    tiny.write_target(folder, num_hidden_layers=1)
    convert(folder, folder / "draft.gguf", "q8_0")
    return SimpleNamespace(target=small.target, draft=folder / "draft.gguf")


@pytest.fixture(scope="session")
def vocabulary(text_library, small):  # noqa: F811
    return Vocabulary(text_library, small.target)


@pytest.fixture(scope="module")
def apis(serve, scripted, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("prompts")
    with serve(scripted.model, None, "--log-prompts-dir", prompts, "--temp", 0, threads=1, parallel=2) as server:
        yield Apis(server.engine.client.url, prompts)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
