// Holds a finished reply to its format and its strict tools, by the keywords that no grammar enforces too.
#pragma once

#include "chat.h"

namespace dspark {

class shaped_schema;

// The chat route leaves the schema of its answer under this key, in whichever field it came.
constexpr const char * REPLY_SCHEMA = "reply_schema";

// A template's arguments name the strict tools under this key, since llama.cpp's own list of tools has no such flag.
constexpr const char * STRICT_TOOLS = "dspark_strict_tools";

// An object with `true` for each.
common_json strict_tools_of(const common_json & request);

class reply_check {
  public:
    // Throws std::invalid_argument, with the cause, for a schema that cannot be obeyed.
    explicit reply_check(const common_json & request);

    // Throws std::runtime_error, which names the keyword. It passes over a call that was cut off.
    void require_kept(const common_chat_msg & reply) const;

  private:
    std::shared_ptr<const shaped_schema>                        format;
    std::map<std::string, std::shared_ptr<const shaped_schema>> tools;
};

bool is_cut(const common_chat_tool_call & call);

}  // namespace dspark
