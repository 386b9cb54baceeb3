// {{ name }} as Python's Jinja prints it, which is what models were trained on. The runtime alone runs a list's items
// together, drops dicts and None, and rounds floats to six places.
#pragma once

#include "dspark/schema/python-literal.h"
#include "runtime.h"

namespace jinja {

inline std::string dspark_repr(const value & item, int depth = 0) {
    if (depth >= JINJA_RECURSIVE_LIMIT) {
        throw std::runtime_error("value is nested too deeply");
    }
    std::string inner;
    if (is_val<value_array>(item)) {
        for (const value & element : item->as_array()) {
            inner += (inner.empty() ? "" : ", ") + dspark_repr(element, depth + 1);
        }
        return "[" + inner + "]";
    }
    if (is_val<value_object>(item)) {
        for (const auto & [key, element] : item->as_ordered_object()) {
            inner += (inner.empty() ? "" : ", ") + dspark_repr(key, depth + 1) + ": " + dspark_repr(element, depth + 1);
        }
        return "{" + inner + "}";
    }
    if (is_val<value_float>(item)) {
        return common_json::make(item->as_float()).dump();
    }
    if (item->is_none()) {
        return "None";
    }
    return is_val<value_string>(item) ? dspark::python_quoted(item->as_string().str()) : item->as_string().str();
}

struct dspark_printed_identifier final : public identifier {
    using identifier::identifier;

    value execute_impl(context & ctx) const override {
        const value item = identifier::execute_impl(ctx);
        if (is_val<value_array>(item) || is_val<value_object>(item) || is_val<value_float>(item) || item->is_none()) {
            if (ctx.is_get_stats) {
                value_t::stats_t::mark_used(item, /*deep =*/true);
            }
            return mk_val<value_string>(dspark_repr(item));
        }
        return item;
    }
};

}  // namespace jinja
