#include "outline.h"

namespace dspark {

namespace {

// What a node outlines: a whole choice, or one of its shapes or constants.
struct origin {
    virtual ~origin() = default;

    std::shared_ptr<const shaped_schema> owner;
    const choice *                       whole = nullptr;
    const shape *                        part  = nullptr;
};

template <typename node>
struct with_origin : node,
                     origin {
    using node::node;
};

class outliner {
  public:
    explicit outliner(std::shared_ptr<const shaped_schema> shaped) : shaped(std::move(shaped)) {}

    common_chat_schema_ptr of(const choice & given, int depth) {
        if (given.is_anything() || depth == MAX_OUTLINE_DEPTH) {
            return made<common_chat_schema_any>(&given, nullptr);
        }
        if (const auto known = outlined.find(&given); known != outlined.end()) {
            auto reference = made<common_chat_schema_ref>(&given, nullptr, "#" + std::to_string(known->second.second));
            reference->target = known->second.first;
            return reference;
        }
        if (given.shapes.empty()) {
            return of_constants(given, &given);
        }
        if (given.shapes.size() == 1 && given.constants.empty()) {
            return of(given.shapes[0], &given, depth + 1);
        }
        auto any_of = made<common_chat_schema_any_of>(&given, nullptr);
        for (const shape & next : given.shapes) {
            any_of->children.push_back(of(next, nullptr, depth + 1));
        }
        if (!given.constants.empty()) {
            any_of->children.push_back(of_constants(given, nullptr));
        }
        return any_of;
    }

  private:
    static constexpr int MAX_OUTLINE_DEPTH = 32;  // what lies deeper still has its grammar

    // A choice is remembered before its parts are outlined, since they may refer to it.
    template <typename node, typename... arguments>
    std::unique_ptr<node> made(const choice * whole, const shape * part, arguments... given) {
        auto next   = std::make_unique<with_origin<node>>(given...);
        next->owner = shaped;
        next->whole = whole;
        next->part  = part;
        if (whole) {
            outlined.try_emplace(whole, next.get(), outlined.size());
        }
        return next;
    }

    common_chat_schema_ptr of_constants(const choice & given, const choice * whole) {
        auto listed    = made<common_chat_schema_enum>(whole, nullptr);
        listed->values = given.constants;
        return listed;
    }

    common_chat_schema_ptr of(const shape & given, const choice * whole, int depth) {
        if (given.type == TYPE_OBJECT) {
            auto object = made<common_chat_schema_object>(whole, &given);
            for (const property & listed : given.properties) {
                object->properties.push_back({ listed.name, of(*listed.value, depth), listed.is_required });
            }
            if (!given.others.empty() && !given.others.back().is_unasked) {
                object->additional_properties = of(*given.others.back().value, depth);
            }
            return object;
        }
        if (given.type == TYPE_ARRAY && !given.first_items.empty()) {
            auto tuple = made<common_chat_schema_tuple>(whole, &given);
            for (const choice * item : given.first_items) {
                tuple->items.push_back(of(*item, depth));
            }
            return tuple;
        }
        if (given.type == TYPE_ARRAY) {
            auto array       = made<common_chat_schema_array>(whole, &given);
            array->items     = of(*given.other_items, depth);
            array->min_items = given.least;
            array->max_items = given.most;
            return array;
        }
        if (given.type == TYPE_STRING) {
            return made<common_chat_schema_string>(whole, &given);
        }
        if (given.type == TYPE_INTEGER) {
            return made<common_chat_schema_integer>(whole, &given);
        }
        return made<common_chat_schema_number>(whole, &given);
    }

    const std::shared_ptr<const shaped_schema>                              shaped;
    std::map<const choice *, std::pair<const common_chat_schema *, size_t>> outlined;  // with a number for its name
};

}  // namespace

common_chat_schema_document outline_of(const json & given) {
    const auto shaped = shaped_schema::usable(given);
    return { outliner(shaped).of(*shaped->root, 0), {} };
}

std::string rule_of(const common_chat_schema & node, grammar_writer & writer) {
    const origin & from = dynamic_cast<const origin &>(node);
    return from.whole ? writer.value(*from.whole) :
           from.part  ? writer.value(*from.part) :
                        writer.any_of(dynamic_cast<const common_chat_schema_enum &>(node).values);
}

}  // namespace dspark
