// Keeps the text of messages from becoming control tokens.
//
// Before the template runs, a mark goes inside whatever spells such a token. Those that are still whole afterwards are
// the template's own. Unlike a flag on each string, a mark survives joining, splitting and tojson.
#pragma once

#include "server-common.h"

#include <array>
#include <set>
#include <string_view>
#include <unordered_map>

class dspark_text {
  public:
    explicit dspark_text(const llama_vocab * vocab);

    // All but a reply that is being continued, whose tokens the client may well mean.
    void mark(common_chat_templates_inputs & inputs);

    // The request's "prompt": the rendered text itself, or its tokens if a message could have spelt a control token.
    json prompt(const std::string & rendered) const;

    static std::string unmarked(std::string text);

  private:
    // The longest added token that starts the text, or nothing. One such as </think> can hold a control token.
    std::string_view added_at(std::string_view text) const;
    bool             is_control(std::string_view piece) const;
    bool             could_start_added(std::string_view end) const;

    std::string marked(std::string_view text);
    json        marked_json(const json & value);
    json        marked_schema(const json & schema);

    const llama_vocab *                               vocab;
    std::unordered_map<std::string_view, llama_token> added;
    std::set<size_t, std::greater<>>                  lengths;
    std::array<bool, 256>                             is_first_byte = {};
    size_t                                            n_found       = 0;
};
