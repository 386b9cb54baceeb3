// What a grammar can enforce of a schema. References, allOf and unions are worked out, so that a value has a choice of
// shapes, each of one type. Keywords that no shape can hold, such as `not`, are left to the validator.
#pragma once

#include "numbers.h"
#include "validator.h"

namespace dspark {

struct choice;

struct property {
    std::string    name;
    const choice * value;
    bool           is_required;
};

// Members of an object that are not listed.
struct other_members {
    text_rules     name;
    const choice * value;

    // The schema allows them only by its silence. In an answer, a small model would fill them with what nobody reads.
    bool is_unasked;
};

struct shape {
    unsigned type;  // TYPE_INTEGER, TYPE_NUMBER, TYPE_STRING, TYPE_ARRAY or TYPE_OBJECT

    number_rules number = {};
    text_rules   text   = {};

    int least = 0, most = -1;  // items or members; -1 for any number

    std::vector<const choice *> first_items = {};
    const choice *              other_items = nullptr;
    bool                        is_unique   = false;

    std::vector<property>      properties = {};
    std::vector<other_members> others     = {};
    bool                       is_closed  = false;  // by the schema's own words
};

struct choice {
    std::vector<const schema *> sources;  // a value must fit them all
    std::vector<json>           constants = {};
    std::vector<shape>          shapes    = {};
    unsigned                    types     = 0;
    bool                        is_done   = false;  // not while its own parts are read

    bool is_impossible() const { return is_done && types == 0; }

    bool is_anything() const { return sources.empty(); }
};

class shaped_schema {
  public:
    // Throws std::invalid_argument, with the cause, for a schema that cannot be obeyed in full.
    static std::shared_ptr<const shaped_schema> whole(const json & given);

    // As much as can be obeyed, or else any value.
    static std::shared_ptr<const shaped_schema> usable(const json & given);

    explicit shaped_schema(json given);

    const document source;
    const choice * root;

  private:
    std::map<std::vector<const schema *>, choice> choices;
};

}  // namespace dspark
