// MiniCPM5's tool calls: <function name="f"><param name="p">value</param></function>. Text is written as it is, or in
// CDATA. Any other value is JSON, or a Python literal, since the template shows past calls in that form.
#pragma once

#include "chat.h"

namespace autoparser {
struct generation_params;
}

namespace dspark {

// Adds the grammar and the parser of a request that may call tools.
common_chat_params with_minicpm5_calls(common_chat_params data, const autoparser::generation_params & inputs);

namespace minicpm5 {
struct reply_rules;
}

// Compares the assistant's turns in a request that has these tools, which must outlive it.
class minicpm5_replies {
  public:
    explicit minicpm5_replies(const common_json & tools);

    // Whether they have the same thinking, text and calls. They may differ in the space around these, in CDATA, in the
    // notation and order of arguments, and in arguments that have their schema's default, which some agents fill in.
    bool are_same(const std::string & one, const std::string & other);

  private:
    void        offer_called(const std::string & turn);
    std::string meaning_of(const common_chat_tool_call & call) const;

    std::map<std::string, const common_json *> functions;
    std::shared_ptr<minicpm5::reply_rules>     asked;  // with only the tools called so far, as schemas take time
};

}  // namespace dspark
