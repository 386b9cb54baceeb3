// A JSON schema, read once: its keywords in the terms of draft 2020-12, with their references resolved.
#pragma once

#include "dspark/bounds/work-budget.h"
#include "values.h"

#include <deque>
#include <unordered_set>

namespace dspark {

struct schema;
enum keyword_form : int;

struct keyword {
    std::string  name;
    const json * value;
    unsigned     applies_to;                                           // values of other types pass

    std::vector<std::pair<std::string, const schema *>> parts   = {};  // its subschemas, or a reference's target
    std::map<std::string, const schema *>               by_name = {};  // the same, if they have names
    std::unordered_set<std::string>                     allowed = {};  // of `enum` and `const`, in canonical form
    unsigned                                            types   = 0;   // of `type`
    std::string                                         text    = {};  // a pattern, or a dynamic reference's anchor

    const schema & only() const { return *parts.front().second; }

    long double number() const { return number_of(*value); }
};

// A schema with an $id of its own, or the root.
struct resource {
    std::string                           uri;
    const json *                          root;
    std::map<std::string, const schema *> anchors = {}, dynamic_anchors = {};
};

struct schema {
    const resource *     home;
    bool                 is_false = false;
    std::vector<keyword> keywords = {};  // in the order in which they must be checked
    std::string          fault    = {};  // why a keyword is missing from them

    const keyword * find(std::string_view name) const;
};

class document {
  public:
    // Takes any JSON. It leaves out each keyword that it cannot obey, and throws only for a schema that is too large.
    explicit document(json given);

    document(const document &) = delete;

    const schema & root() const { return nodes.front(); }

    // Throws std::invalid_argument if a keyword that a value could meet was left out.
    void require_whole() const;

    // For work on this schema, in proportion to its size, since a request can hold any number of them.
    work_budget new_budget() const;

  private:
    const schema & read(const json & given, resource * home, int depth);
    resource *     read_names(const json & given, const schema & node, resource * home);
    void           read_keyword(keyword & next, keyword_form form, resource * home, int depth);
    void           resolve(keyword & reference, const resource & home);
    const json *   pointed_to(const json & start, const std::string & pointer);

    const json                             source;
    const size_t                           n_bytes;
    work_budget                            budget;
    std::deque<schema>                     nodes;
    std::map<const json *, const schema *> by_source;
    std::map<std::string, resource>        resources;
};

}  // namespace dspark
