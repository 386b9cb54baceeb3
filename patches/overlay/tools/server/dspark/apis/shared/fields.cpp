#include "fields.h"

#include "common.h"

#include <algorithm>

namespace dspark::apis {

const json & field::checked(bool (json::*is_right)() const, const char * kind) const {
    if (!node) {
        refuse("is required.");
    }
    if (!(node->*is_right)()) {
        refuse(std::string("must be ") + kind + ".");
    }
    return *node;
}

field field::operator[](const char * key) const {
    return { node && object().contains(key) ? &node->at(key) : nullptr, path.empty() ? key : path + "." + key };
}

bool field::is_unused() const {
    return !node || node->empty() || *node == false || *node == "";
}

std::string field::text() const {
    return checked(&json::is_string, "a string").get<std::string>();
}

std::string field::one_of(const std::vector<std::string> & allowed) const {
    if (std::find(allowed.begin(), allowed.end(), text()) == allowed.end()) {
        refuse_value("Use one of: " + string_join(allowed, ", ") + ".");
    }
    return text();
}

bool field::is_true() const {
    return node && checked(&json::is_boolean, "true or false").get<bool>();
}

int field::integer() const {
    return std::clamp<double>(checked(&json::is_number, "a number").get<double>(), INT32_MIN, INT32_MAX);
}

const json & field::object() const {
    return checked(&json::is_object, "an object");
}

std::vector<field> field::items() const {
    std::vector<field> found;
    for (size_t i = 0; node && i < checked(&json::is_array, "a list").size(); ++i) {
        found.push_back({ &node->at(i), path + "[" + std::to_string(i) + "]" });
    }
    return found;
}

std::vector<std::string> field::texts() const {
    std::vector<std::string> found;
    for (const field & item : is_text() ? std::vector<field>{ *this } : items()) {
        found.push_back(item.text());
    }
    return found;
}

json field::members() const {
    json kept = object();
    for (const auto & [key, member] : node->items()) {
        if (member.is_null()) {
            kept.erase(key);
        }
    }
    return kept;
}

void field::refuse_value(const std::string & remedy) const {
    refuse("is '" + text() + "', which this server does not support." + (remedy.empty() ? "" : " " + remedy));
}

void field::refuse_if_used(const std::string & reason) const {
    if (!is_unused()) {
        refuse("is not supported: " + reason);
    }
}

}  // namespace dspark::apis
