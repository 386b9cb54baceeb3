#include "numbers.h"

#include "common.h"

#include <cmath>
#include <optional>
#include <tuple>

namespace dspark {

namespace {

constexpr size_t MAX_DIGITS = 24;  // on either side of the point, so that a number ends

// A number's size, digit by digit.
struct decimal {
    std::string whole, fraction;

    explicit decimal(const json & number) {
        const std::string text     = number.dump();
        const size_t      exponent = std::min(text.find('e'), text.size());
        std::string       digits   = text.substr(text[0] == '-', exponent - (text[0] == '-'));
        const size_t      dot      = std::min(digits.find('.'), digits.size());
        const int         point    = dot + (exponent < text.size() ? std::stoi(text.substr(exponent + 1)) : 0);

        digits.erase(dot, 1);
        digits   = std::string(std::max(1 - point, 0), '0') + digits + std::string(std::max(point, 0), '0');
        whole    = digits.substr(0, std::max(point, 1));
        fraction = digits.substr(whole.size());
        fraction.erase(fraction.find_last_not_of('0') + 1);
    }

    bool is_short() const { return whole.size() < MAX_DIGITS && fraction.size() < MAX_DIGITS; }
};

// A bound on a number's size, which is compared with the digits as they come. An order is -1, 0 or 1.
struct size_limit {
    decimal size;
    bool    is_exclusive;

    static int compared(int order, char digit, const std::string & digits, size_t index) {
        const char own = index < digits.size() ? digits[index] : '0';
        return order ? order : (digit > own) - (digit < own);
    }

    int after_whole(int order, size_t n_digits) const {
        return n_digits == size.whole.size() ? order : n_digits < size.whole.size() ? -1 : 1;
    }

    int at_end(int order, size_t n_fraction) const { return order ? order : -(n_fraction < size.fraction.size()); }
};

// The numbers of one sign, without it.
class size_grammar {
  public:
    std::optional<size_limit> lowest, highest;

    size_t n_places = MAX_DIGITS;  // of the fraction
    int    modulus  = 1;           // of the number, counted in the last of those places

    size_grammar(rule_list & rules, work_budget & budget) : rules(rules), budget(budget) {}

    // Empty if there is no such number.
    std::string rule() { return rule_of({}); }

  private:
    struct place {
        bool   is_fraction = false, is_zero = false;
        size_t n_digits = 0;
        int    low = 0, high = 0;  // how the digits so far compare with each limit's
        int    remainder = 0;

        bool operator<(const place & other) const {
            return std::tie(is_fraction, is_zero, n_digits, low, high, remainder) <
                   std::tie(other.is_fraction, other.is_zero, other.n_digits, other.low, other.high, other.remainder);
        }
    };

    place after_digit(place at, char digit) const {
        const auto order = [&](const std::optional<size_limit> & limit, int before) {
            return limit ? limit->compared(before, digit, at.is_fraction ? limit->size.fraction : limit->size.whole,
                                           at.n_digits) :
                           0;
        };
        return { at.is_fraction,          !at.is_fraction && at.n_digits == 0 && digit == '0',
                 at.n_digits + 1,         order(lowest, at.low),
                 order(highest, at.high), (at.remainder * 10 + digit - '0') % modulus };
    }

    place after_point(place at) const {
        return { true,
                 false,
                 0,
                 lowest ? lowest->after_whole(at.low, at.n_digits) : 0,
                 highest ? highest->after_whole(at.high, at.n_digits) : 0,
                 at.remainder };
    }

    bool can_end(place at) const {
        at = at.is_fraction ? at : after_point(at);
        for (size_t i = at.n_digits; i < n_places && at.remainder; i++) {
            at.remainder = at.remainder * 10 % modulus;
        }
        return at.remainder == 0 && (!lowest || lowest->at_end(at.low, at.n_digits) >= lowest->is_exclusive) &&
               (!highest || highest->at_end(at.high, at.n_digits) <= -highest->is_exclusive);
    }

    std::string rule_of(const place & at) {
        if (const auto known = names.find(at); known != names.end()) {
            return known->second;
        }
        budget.spend(20);
        std::map<std::string, std::string> characters_to;
        for (char digit = '0'; digit <= '9' && !at.is_zero && at.n_digits < (at.is_fraction ? n_places : MAX_DIGITS);
             digit++) {
            characters_to[rule_of(after_digit(at, digit))] += digit;
        }
        if (!at.is_fraction && at.n_digits > 0) {
            characters_to[rule_of(after_point(at))] += '.';
        }
        std::vector<std::string> alternatives(at.n_digits > 0 && can_end(at), R"("")");
        for (const auto & [next, characters] : characters_to) {
            if (!next.empty()) {
                alternatives.push_back("[" + characters + "] " + next);
            }
        }
        return names[at] = alternatives.empty() ? "" : rules.add_any_of(alternatives);
    }

    rule_list &                  rules;
    work_budget &                budget;
    std::map<place, std::string> names;
};

// Each remainder needs rules of its own, unless the last digits alone decide.
void follow_step(const number_rules & number, size_grammar & sizes) {
    if (number.is_integer) {
        sizes.n_places = 0;
    }
    if (number.step.is_null()) {
        return;
    }
    const decimal     step(number.step);
    const long double modulus = std::round(number_of(number.step) * std::pow(10.0L, step.fraction.size()));
    if (step.is_short() && (modulus <= 128 || std::fmod(1000.0L, modulus) == 0) &&
        (step.fraction.empty() || !number.is_integer)) {
        sizes.n_places = step.fraction.size();
        sizes.modulus  = modulus;
    }
}

// The rule for the numbers of one sign, or none.
std::vector<std::string> signed_rules(const number_rules & number,
                                      int                  sign,
                                      bool                 is_python,
                                      rule_list &          rules,
                                      work_budget &        budget) {
    const auto & inner = sign > 0 ? number.lowest : number.highest;  // the bound on the side of zero
    const auto & outer = sign > 0 ? number.highest : number.lowest;
    const auto   size  = [&](const number_rules::bound & given, long double otherwise) {
        return given.value.is_null() ? otherwise : sign * number_of(given.value);
    };
    const long double least = size(inner, -1), most = size(outer, INFINITY);
    if (most < 0) {
        return {};
    }
    size_grammar sizes(rules, budget);
    follow_step(number, sizes);
    if (least >= 0 && decimal(inner.value).is_short()) {
        sizes.lowest = { decimal(inner.value), inner.is_exclusive };
    }
    if (sign < 0 && least <= 0) {  // there is no -0
        sizes.lowest = { decimal(json(0)), true };
    }
    if (!outer.value.is_null() && decimal(outer.value).is_short()) {
        sizes.highest = { decimal(outer.value), outer.is_exclusive };
    }
    const std::string        prefix = sign < 0 ? R"("-" )" : "";
    const std::string        digits = prefix + R"([1-9] ("." [0-9]{1,17})? "e" )";
    std::vector<std::string> found;
    if (const std::string plain = sizes.rule(); !plain.empty()) {
        found.push_back(prefix + plain);
    }
    if (is_python && !number.is_integer && number.step.is_null()) {
        found.insert(found.end(), least <= 0 && most >= 1e-4, digits + R"("-" ("0" [5-9] | [1-9] [0-9]{1,2}))");
        found.insert(found.end(), least <= 1e16 && most >= 1e308,
                     digits + R"("+" ("1" [6-9] | [2-9] [0-9] | [1-3] [0-9]{2}))");
    }
    return found;
}

void tighten(number_rules::bound & bound, const json & value, bool is_exclusive, int direction) {
    const long double gain = bound.value.is_null() ? 1 : direction * (number_of(value) - number_of(bound.value));
    if (gain > 0 || (gain == 0 && is_exclusive)) {
        bound = { value, is_exclusive };
    }
}

}  // namespace

void number_rules::raise_lowest(const json & value, bool is_exclusive) {
    tighten(lowest, value, is_exclusive, 1);
}

void number_rules::lower_highest(const json & value, bool is_exclusive) {
    tighten(highest, value, is_exclusive, -1);
}

bool number_rules::is_empty() const {
    if (lowest.value.is_null() || highest.value.is_null()) {
        return false;
    }
    const long double least = number_of(lowest.value), most = number_of(highest.value);
    if (is_integer) {
        return (lowest.is_exclusive ? std::floor(least) + 1 : std::ceil(least)) >
               (highest.is_exclusive ? std::ceil(most) - 1 : std::floor(most));
    }
    return least > most || (least == most && (lowest.is_exclusive || highest.is_exclusive));
}

std::string number_rule(const number_rules & number, bool is_python, rule_list & rules, work_budget & budget) {
    if (number.lowest.value.is_null() && number.highest.value.is_null() && number.step.is_null()) {
        const std::string more  = "[0-9]{0," + std::to_string(MAX_DIGITS - 1) + "}";
        const std::string whole = R"("-"? ("0" | [1-9] )" + more + ")";
        return rules.add(number.is_integer ? whole : whole + R"( ("." [0-9] )" + more + ")? ([eE] [-+]? [0-9]{1,3})?");
    }
    std::vector<std::string> alternatives = signed_rules(number, 1, is_python, rules, budget);
    for (const std::string & negative : signed_rules(number, -1, is_python, rules, budget)) {
        alternatives.push_back(negative);
    }
    if (alternatives.empty()) {
        throw std::invalid_argument("In the schema, no number fits both its bounds and its `multipleOf`.");
    }
    return rules.add_any_of(alternatives);
}

}  // namespace dspark
