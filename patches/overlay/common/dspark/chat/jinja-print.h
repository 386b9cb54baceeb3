// {{ name }} as Python's Jinja prints it, which is what models were trained on. The runtime alone runs a list's items
// together, drops dicts and None, and rounds floats to six places.
#pragma once

#include "dspark/schema/python-literal.h"
#include "jinja/runtime.h"

namespace dspark {

inline std::string python_repr(const jinja::value & item, int depth = 0) {
    if (depth >= JINJA_RECURSIVE_LIMIT) {
        throw std::runtime_error("value is nested too deeply");
    }
    std::string inner;
    if (jinja::is_val<jinja::value_array>(item)) {
        for (const jinja::value & element : item->as_array()) {
            inner += (inner.empty() ? "" : ", ") + python_repr(element, depth + 1);
        }
        return "[" + inner + "]";
    }
    if (jinja::is_val<jinja::value_object>(item)) {
        for (const auto & [key, element] : item->as_ordered_object()) {
            inner += (inner.empty() ? "" : ", ") + python_repr(key, depth + 1) + ": " + python_repr(element, depth + 1);
        }
        return "{" + inner + "}";
    }
    if (jinja::is_val<jinja::value_float>(item)) {
        return common_json::make(item->as_float()).dump();
    }
    if (item->is_none()) {
        return "None";
    }
    return jinja::is_val<jinja::value_string>(item) ? dspark::python_quoted(item->as_string().str()) : item->as_string().str();
}

struct printed_identifier final : public jinja::identifier {
    using identifier::identifier;

    jinja::value execute_impl(jinja::context & ctx) const override {
        const jinja::value item = jinja::identifier::execute_impl(ctx);
        if (jinja::is_val<jinja::value_array>(item) || jinja::is_val<jinja::value_object>(item) || jinja::is_val<jinja::value_float>(item) || item->is_none()) {
            if (ctx.is_get_stats) {
                jinja::value_t::stats_t::mark_used(item, /*deep =*/true);
            }
            return jinja::mk_val<jinja::value_string>(python_repr(item));
        }
        return item;
    }
};

}  // namespace dspark
