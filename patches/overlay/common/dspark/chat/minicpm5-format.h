// What the grammar of MiniCPM5's replies and their parser share.
#pragma once

#include "chat.h"
#include "dspark/schema/shapes.h"

#include <optional>

namespace dspark::minicpm5 {

inline const std::string TURN = "<|im_start|>assistant\n", THINK = "<think>", THINK_END = "</think>";
inline const std::string CALL = "<function name=\"", CALL_END = "</function>", NAME_END = "\">";
inline const std::string PARAM = "<param name=\"", PARAM_END = "</param>";
inline const std::string CDATA = "<![CDATA[", CDATA_END = "]]></param>";

// After this character, CALL is quoted in prose and starts no call.
constexpr char CODE_MARK = '`';

struct offered_tool {
    std::string                          name;
    std::shared_ptr<const shaped_schema> parameters;
    bool                                 is_strict;
};

struct reply_rules {
    std::vector<offered_tool>            tools;
    std::shared_ptr<const shaped_schema> format;  // of an answer, if it must be JSON

    bool must_call, may_call_many, is_continued, separates_thinking;
    bool continues_after_newline = false;  // the client has that newline already

    // Then the grammar waits for a sign of a call.
    bool is_free_text() const { return !must_call && !format; }
};

std::string reply_grammar(const reply_rules & asked);

// Takes any text, since no grammar covers thinking or a prefill. Each part of the result only grows as the text does. A
// call's arguments are valid JSON exactly if the call was closed.
common_chat_msg read_reply(const reply_rules & asked, const std::string & text, bool is_partial);

// A finished turn, without the space around its thinking and its text. Nothing if the message would leave out any other
// part of what was written, such as text between two parameters.
std::optional<common_chat_msg> read_whole_turn(const reply_rules & asked, const std::string & text);

}  // namespace dspark::minicpm5
