#include "values.h"

#include "common.h"

#include <algorithm>
#include <cmath>

namespace dspark {

json_type type_of(const json & value) {
    if (value.is_number()) {
        return std::floor(value.get<double>()) == value.get<double>() ? TYPE_INTEGER : TYPE_FRACTION;
    }
    return value.is_string()  ? TYPE_STRING :
           value.is_object()  ? TYPE_OBJECT :
           value.is_array()   ? TYPE_ARRAY :
           value.is_boolean() ? TYPE_BOOLEAN :
                                TYPE_NULL;
}

long double number_of(const json & number) {
    if (!number.is_number_integer()) {
        return number.get<double>();
    }
    if (number.get<double>() < 0) {
        return number.get<long long>();
    }
    return number.get<unsigned long long>();
}

std::string canonical(const json & value) {
    if (value.is_number_float() && type_of(value) == TYPE_INTEGER) {
        return string_format("%.0f", value.get<double>() + 0.0);  // the sum has no -0
    }
    if (!value.is_array() && !value.is_object()) {
        return value.dump_safe();
    }
    std::vector<std::string> parts;
    for (auto item = value.begin(); item != value.end(); ++item) {
        parts.push_back((value.is_object() ? json(item.key()).dump_safe() + ":" : "") + canonical(*item));
    }
    if (value.is_array()) {
        return "[" + string_join(parts, ",") + "]";
    }
    std::sort(parts.begin(), parts.end());
    return "{" + string_join(parts, ",") + "}";
}

const json & member(const json & object, const std::string & key) {
    static const json none;
    return object.is_object() && object.contains(key) ? object.at(key) : none;
}

}  // namespace dspark
