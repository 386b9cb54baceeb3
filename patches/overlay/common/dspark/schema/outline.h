// Stands in for llama.cpp's reader of schemas and its writer of their grammars. Its parsers for other templates look at
// a tool's parameters through its own tree of a schema, so they get one that outlines our shapes.
#pragma once

#include "ggml.h"  // json-schema.h needs it first
#include "grammar.h"
#include "json-schema.h"

namespace dspark {

// Takes any schema. What must be obeyed in full is refused elsewhere, by a reply_check.
common_chat_schema_document outline_of(const json & given);

// A rule's name, for a node of an outline.
std::string rule_of(const common_chat_schema & node, grammar_writer & writer);

}  // namespace dspark
