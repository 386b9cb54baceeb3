// JSON values as JSON Schema sees them: 1.0 is the integer 1, and the order of an object's members does not count.
#pragma once

#include "json.h"

namespace dspark {

using json = common_json;

// A set of these is their sum.
enum json_type : unsigned {
    TYPE_NULL     = 1,
    TYPE_BOOLEAN  = 2,
    TYPE_INTEGER  = 4,
    TYPE_FRACTION = 8,
    TYPE_STRING   = 16,
    TYPE_ARRAY    = 32,
    TYPE_OBJECT   = 64,
    TYPE_NUMBER   = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY      = 127,
};

json_type   type_of(const json & value);
long double number_of(const json & number);

// The same text for equal values, and for no others.
std::string canonical(const json & value);

// Null where there is none. Unlike json::value(), it copies nothing.
const json & member(const json & object, const std::string & key);

}  // namespace dspark
