// Reads a request's JSON so that whatever is wrong with it is refused by its name.
#pragma once

#include "json.h"

namespace dspark::apis {

using json = common_json;

struct refusal : std::invalid_argument {
    refusal(const std::string & path, const std::string & why) :
        std::invalid_argument((path.empty() ? "The request" : "'" + path + "'") + " " + why),
        path(path) {}

    std::string path;
};

// A place in the request, such as messages[2].content. A null counts as absent. The accessors throw a refusal.
class field {
  public:
    explicit field(const json & body) : field(&body, "") {}

    explicit operator bool() const { return node != nullptr; }

    field operator[](const char * key) const;

    bool is_text() const { return node && node->is_string(); }

    // Absent, false, or an empty list, object or text: the forms in which clients ask for nothing.
    bool is_unused() const;

    json value() const { return node ? *node : json(); }

    std::string text() const;

    std::string text_or(const std::string & fallback) const { return node ? text() : fallback; }

    std::string        one_of(const std::vector<std::string> & allowed) const;
    bool               is_true() const;
    int                integer() const;
    const json &       object() const;
    std::vector<field> items() const;  // none if absent

    // A list of texts, or one alone.
    std::vector<std::string> texts() const;

    // An object's members, less those that are null.
    json members() const;

    [[noreturn]] void refuse(const std::string & why) const { throw refusal(path, why); }

    [[noreturn]] void refuse_value(const std::string & remedy = "") const;

    void refuse_if_used(const std::string & reason) const;

  private:
    field(const json * node, std::string path) :
        node(node && !node->is_null() ? node : nullptr),
        path(std::move(path)) {}

    const json & checked(bool (json::*is_right)() const, const char * kind) const;

    const json * node;
    std::string  path;
};

}  // namespace dspark::apis
