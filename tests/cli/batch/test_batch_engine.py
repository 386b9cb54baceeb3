"""batch, on the real engine."""

import json

from harness import dspark, refusal

from dspark.cli.batch.answers import Question
from dspark.cli.batch.prefix import share_prefix


def test_a_shared_prefix_is_computed_once_for_all_slots(serve, small, tmp_path):
    prefix = "the cat and the hat " * 10
    with serve(small.target, parallel=4, threads=1, slot_folder=tmp_path) as server:
        share_prefix(server.engine.client, Question(None, None, False, {}), prefix, 4, 8192, tmp_path)
        timings = [server.chat(f"{prefix}row {slot}", 1, id_slot=slot)["timings"] for slot in range(4)]
        computed = next(line for line in server.call("/metrics").splitlines() if line.startswith("llamacpp:prompt_tok"))
    assert all(each["cache_n"] > 100 > each["prompt_n"] for each in timings)
    assert float(computed.split()[1]) - sum(each["prompt_n"] for each in timings) < 2 * timings[0]["cache_n"]
    assert not list(tmp_path.iterdir())


def test_rows_keep_to_a_schema_and_stay_off_the_disk(engine, small, tmp_path, home):
    rows, schema, output = tmp_path / "rows.jsonl", tmp_path / "schema.json", tmp_path / "out.jsonl"
    rows.write_text("".join(json.dumps({"id": number, "text": "word " * 50}) + "\n" for number in range(10)))
    command = ["batch", rows, "--model", small.target, "-p", "Judge {text}", "--schema", schema, "--threads", 1, "-o"]

    schema.write_text(json.dumps({"type": "string", "pattern": r"(a)\1"}))
    assert "refused" in refusal(*command, output) and not output.exists()

    schema.write_text(json.dumps({"properties": {"mood": {"enum": ["good", "bad"]}}, "required": ["mood"]}))
    dspark(*command, output)
    answered = list(map(json.loads, output.read_text().splitlines()))
    assert [row["id"] for row in answered] == list(range(10)) and {row["mood"] for row in answered} <= {"good", "bad"}
    assert not list(home.glob("prompts/*"))
