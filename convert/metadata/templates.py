"""A checkpoint's chat templates, from each of the places where transformers has kept them."""

from pathlib import Path
from typing import Any

from dspark.convert.config import read_json, refuse_lfs_pointer
from dspark.runtime.progress import Reporter
from dspark.runtime.text import read_text

KEY = "tokenizer.chat_template"


def template_fields(folder: Path, reporter: Reporter, base: Path | None = None) -> dict[str, Any]:
    """As in transformers, templates in files of their own win. An adapter without any has those of its `base`."""
    settings = read_json(folder / "tokenizer_config.json", required=False)
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/[!.]*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    older = read_json(folder / "chat_template.json", required=False)
    templates = _by_name(settings.get("chat_template") or older.get("chat_template"))
    for name, path in files.items():
        refuse_lfs_pointer(path)
        text = read_text(path)
        if templates.get(name, text).strip() != text.strip():
            reporter.note(f"Warning: {path} is used, and not the different chat template in the JSON files beside it.")
        templates[name] = text

    if base and not templates:
        return template_fields(base, reporter)

    default = templates.pop("default", None)
    if unused := [name for name in templates if name != "tool_use"]:
        reporter.note(
            f"Warning: the chat templates {', '.join(unused)} of {folder} are stored but never chosen. "
            "Requests with tools use tool_use, and others use default."
        )
    if not default and "tool_use" not in templates:
        reporter.note(
            f"Warning: {folder} has no chat template, in chat_template.jinja or tokenizer_config.json. "
            "Chats will use ChatML, which this model may not know."
        )
    fields: dict[str, Any] = {KEY: default} if default else {}
    if templates:
        fields |= {f"{KEY}.{name}": text for name, text in templates.items()} | {f"{KEY}s": list(templates)}
    return fields


def _by_name(declared: Any) -> dict[str, str]:
    if isinstance(declared, list):
        declared = {entry["name"]: entry["template"] for entry in declared}
    templates = declared if isinstance(declared, dict) else {"default": declared}
    return {name: text.replace("\r\n", "\n") for name, text in templates.items() if text}
