// Values as Python writes them, which is how templates show a model its past calls. JSON is read too.
#pragma once

#include "values.h"

namespace dspark {

std::string python_quoted(const std::string & text);
std::string python_scalar(const json & value);

struct literal {
    enum status_type { WHOLE, UNFINISHED, INVALID };

    status_type status;
    std::string as_json = {};  // numbers keep their digits
    size_t      length  = 0;
};

// The literal that starts the text, with the white space around it.
literal read_literal(std::string_view text);

}  // namespace dspark
