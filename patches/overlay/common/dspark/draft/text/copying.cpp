#include "copying.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

namespace dspark {

namespace {

// A text's weight is its bytes, with a run of spaces as one.
constexpr size_t TOKEN_WEIGHT = 4;
constexpr size_t LONG_COPY    = 6 * TOKEN_WEIGHT;
constexpr size_t SURE_COPY    = 128 * TOKEN_WEIGHT;  // a longer one is no likelier to go on
constexpr size_t FIRM_COPY    = 32 * TOKEN_WEIGHT;   // which is likely to go on after a change
constexpr size_t NEAR_BONUS   = 2 * TOKEN_WEIGHT;
constexpr size_t NAME_BONUS   = 4 * TOKEN_WEIGHT;    // for going on straight after a word that was replaced

// In bytes.
constexpr size_t SHORTEST_MATCH = sizeof(uint32_t);
constexpr size_t LONGEST_MATCH  = 192;
constexpr size_t NEARBY         = 160;  // that a change may add or skip
constexpr size_t LONGEST_CHANGE = 48;

// Logits.
constexpr float OTHER_AGAIN  = -0.5f;
constexpr float CHANGE_PROOF = 2.0f;
constexpr float SUREST       = 6.0f;
constexpr float AFTER_FENCE  = -0.5f;

constexpr std::string_view ESCAPABLE = "\"\\\n\t\r", ESCAPE_LETTERS = "\"\\ntr", FENCE = "\n```";

bool is_digit(char byte) {
    return byte >= '0' && byte <= '9';
}

bool is_word_byte(char byte) {
    return is_digit(byte) || byte == '_' || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

bool is_word(std::string_view text) {
    return std::all_of(text.begin(), text.end(), is_word_byte);
}

bool has_at(std::string_view text, size_t at, std::string_view part) {
    return text.substr(at, part.size()) == part;
}

// The letter of an escape does not belong to the word after it.
bool splits_word(std::string_view text, size_t at) {
    return at > 0 && at < text.size() && is_word_byte(text[at - 1]) && is_word_byte(text[at]) &&
           !(at > 1 && text[at - 2] == '\\');
}

size_t word_end(std::string_view text, size_t at) {
    return std::find_if_not(text.begin() + at, text.end(), is_word_byte) - text.begin();
}

size_t weight_of(std::string_view text, size_t start, size_t end) {
    size_t weight = 0;
    for (size_t at = start; at < end; ++at) {
        weight += text[at] != ' ' || at == 0 || text[at - 1] != ' ';
    }
    return weight;
}

// How many bytes before `end` are the same as the text's last.
size_t matched_before(std::string_view text, size_t end, size_t most) {
    size_t n_bytes = 0;
    while (n_bytes < std::min(most, end) && text[end - 1 - n_bytes] == text[text.size() - 1 - n_bytes]) {
        ++n_bytes;
    }
    return n_bytes;
}

// The size of a line number and its separator, as agents' tools put them before each line of a file; or 0.
size_t margin_size(std::string_view line) {
    line                = line.substr(0, 16);
    const size_t digits = std::min(line.find_first_not_of(' '), line.size());
    const size_t after  = std::find_if_not(line.begin() + digits, line.end(), is_digit) - line.begin();
    for (const std::string_view separator : { "\t", "\xe2\x86\x92", ": ", "| ", " | ", "|" }) {
        if (after > digits && has_at(line, after, separator)) {
            return after + separator.size();
        }
    }
    return 0;
}

bool is_escaped(std::string_view text, size_t at) {
    size_t first = at;
    while (first > 0 && text[first - 1] == '\\') {
        --first;
    }
    return (at - first) % 2 == 1;
}

// True if the nearest quote before `at` on its line opens the value of a JSON key.
bool is_in_json_string(std::string_view text, size_t at) {
    while (at > 0 && text[at - 1] != '\n' && (text[at - 1] != '"' || is_escaped(text, at - 1))) {
        --at;
    }
    const auto follows = [&](std::string_view part) {
        return at >= part.size() && has_at(text, at - part.size(), part);
    };
    return follows("\": \"") || follows("\":\"");
}

}  // namespace

size_t copy_tracker::copy::score() const {
    return weight + head_start + std::min(inherited, 3 * weight);
}

size_t copy_tracker::copy::legacy() const {
    return score() * std::min(score(), FIRM_COPY) / FIRM_COPY / 2;
}

// The logit of the next token being copied too. From the prompt, that is about 27% after one token, 70% after 4 and 94%
// after 16. A reply that repeats itself is less sure to go on.
float copy_tracker::confidence_of(const copy & at) const {
    const float log_tokens = std::log(static_cast<float>(std::clamp<size_t>(at.score(), 3, SURE_COPY)) / TOKEN_WEIGHT);
    return at.from < prompt_size ? 1.3f * log_tokens - 1.0f : 1.15f * log_tokens - 1.9f;
}

// The likeliest first. None if the next byte can only be copied as it is.
std::vector<copy_tracker::reading> copy_tracker::readings(std::string_view text, const copy & at) const {
    const char byte = text[at.from];
    if (const size_t margin = at.skips_margin && text[at.from - 1] == '\n' ? margin_size(text.substr(at.from)) : 0) {
        return {
            { margin, "", at.style }
        };
    }
    for (int index = 0; index < static_cast<int>(changes.size()) && changes[index].old_size > 0; ++index) {
        const change &         made = changes[index];
        const std::string_view old  = text.substr(made.old_at, made.old_size);
        if (byte == old[0] && has_at(text, at.from, old) && !splits_word(text, at.from) &&
            !splits_word(text, at.from + old.size())) {
            const reading changed = { old.size(), std::string(text.substr(made.new_at, made.new_size)), at.style, index,
                                      true };
            const reading kept    = { old.size(), std::string(old), at.style, index, false };
            return made.odds > 0.0f ? std::vector{ changed, kept } : std::vector{ kept, changed };
        }
    }

    const size_t kind = ESCAPABLE.find(byte);
    if (kind == ESCAPABLE.npos) {
        return {};
    }
    const bool           is_last = at.from + 1 == text.size();
    const size_t         escape  = byte == '\\' && !is_last ? ESCAPE_LETTERS.find(text[at.from + 1]) : ESCAPABLE.npos;
    std::vector<reading> ways    = {
        { 1, { '\\', ESCAPE_LETTERS[kind] }, quoting::ESCAPED },
        { 1, { byte },                       quoting::SAME    },
    };
    if (escape != ESCAPABLE.npos) {
        ways[1] = { 2, std::string(text.substr(at.from, 2)), quoting::SAME };
        ways.push_back({ 2, { ESCAPABLE[escape] }, quoting::UNESCAPED });
    }
    const quoting likeliest = at.style == quoting::UNESCAPED && ways.size() < 3 ? quoting::SAME : at.style;
    std::stable_partition(ways.begin(), ways.end(), [&](const reading & way) { return way.style == likeliest; });
    return ways;
}

// Moves on as far as whole readings fit the text. False if the text has parted from the source, or the source has run out.
bool copy_tracker::keep_up(std::string_view text, copy & at) {
    while (at.to < text.size() && at.from < at.to) {
        const std::vector<reading> ways = readings(text, at);
        if (ways.empty()) {
            if (text[at.from] != text[at.to]) {
                return false;
            }
            at.weight += weight_of(text, at.to, at.to + 1);
            ++at.from;
            ++at.to;
            continue;
        }
        const std::string_view rest = text.substr(at.to);

        const auto way = std::find_if(ways.begin(), ways.end(), [&](const reading & each) {
            return has_at(each.written, 0, rest.substr(0, each.written.size()));
        });
        if (way == ways.end() || way->written.size() > rest.size()) {
            return way != ways.end();
        }
        if (way->change_index >= 0) {
            change &    made  = changes[way->change_index];
            const float proof = way->is_changed ? CHANGE_PROOF : -1.25f * CHANGE_PROOF;
            if (!std::exchange(made.is_tried, true) && made.odds != OTHER_AGAIN) {
                name_odds = std::clamp(name_odds + proof / 2, -2.0f, 3.0f);
            }
            made.odds = std::clamp(made.odds + proof, -SUREST, SUREST);
        }
        at.weight += weight_of(text, at.to, at.to + way->written.size());
        at.from += way->n_bytes;
        at.to += way->written.size();
        at.style = way->style;
    }
    return at.from < at.to;
}

copy_tracker::copy copy_tracker::copy_at(std::string_view text, size_t end, size_t n_matched) const {
    const size_t start     = end - n_matched;
    const size_t line      = text.rfind('\n', end - 1) + 1;
    const size_t margin    = margin_size(text.substr(line));
    const bool   is_quoted = is_in_json_string(text, text.size());

    copy found         = { true, end, text.size(), weight_of(text, start, end) };
    found.skips_margin = margin > 0 && start + 1 >= line + margin;
    found.first_from   = start;
    found.first_to     = text.size() - n_matched;
    if (is_quoted != is_in_json_string(text, end)) {
        found.style = is_quoted ? quoting::ESCAPED : quoting::UNESCAPED;
    }
    return found;
}

// Of equals, the latest.
copy_tracker::copy copy_tracker::longest_match(std::string_view text) const {
    const auto word_before = [&](size_t end) {
        uint32_t word;
        memcpy(&word, text.data() + end - sizeof(word), sizeof(word));
        return word;
    };
    if (text.size() <= SHORTEST_MATCH) {
        return {};
    }
    const uint32_t last     = word_before(text.size());
    size_t         best_end = 0;
    size_t         best     = SHORTEST_MATCH - 1;
    for (size_t end = text.size() - 1; end > best && best < LONGEST_MATCH; --end) {
        // only a match that reaches further back can win, which one more comparison rules out for most
        if (word_before(end) == last && text[end - 1 - best] == text[text.size() - 1 - best]) {
            if (const size_t n_matched = matched_before(text, end, LONGEST_MATCH); n_matched > best) {
                best     = n_matched;
                best_end = end;
            }
        }
    }
    return best_end > 0 ? copy_at(text, best_end, best) : copy();
}

// Takes the lead with a match just after the place where the last copy broke, if that scores more.
void copy_tracker::resume(std::string_view text, size_t score_to_beat, bool is_word_whole) {
    const size_t n_added = text.size() - broken.to;
    if (!broken.is_alive || n_added > NEARBY) {
        return;
    }
    const size_t firmness     = std::min(broken.score(), FIRM_COPY);
    const size_t old_name_end = word_end(text, broken.from);
    const size_t new_name_end = word_end(text, broken.to);

    copy best;
    for (size_t end = broken.from; end < std::min(text.size(), broken.from + n_added + NEARBY); ++end) {
        const size_t n_matched  = matched_before(text, end, std::min(end - broken.from, n_added));
        const bool   is_renamed = end - old_name_end == text.size() - new_name_end && end >= old_name_end &&
                                  end - old_name_end <= n_matched && new_name_end > broken.to &&
                                  (old_name_end > broken.from || is_word_byte(text[broken.from - 1])) &&
                                  (end > old_name_end || is_word_whole);
        if (n_matched == 0 && !is_renamed) {
            continue;
        }
        copy found       = broken;
        found.from       = end;
        found.to         = text.size();
        found.weight     = weight_of(text, end - n_matched, end);
        found.first_from = end - n_matched;
        found.first_to   = text.size() - n_matched;
        found.is_linked  = false;
        found.inherited  = broken.legacy();
        found.head_start = (is_renamed ? NAME_BONUS : NEAR_BONUS) * firmness / FIRM_COPY;
        if (!is_renamed && found.weight < SHORTEST_MATCH) {
            found.inherited  = 0;  // a few bytes match somewhere near by chance
            found.head_start = found.weight;
        }
        if (found.score() > best.score()) {
            best = found;
        }
    }
    if (best.score() > score_to_beat) {
        lead = best;
        if (lead.inherited > 0) {
            link(text);
        }
    }
}

// If the lead is the broken copy going on, what lies between them is a change.
void copy_tracker::link(std::string_view text) {
    if (!broken.is_alive || lead.is_linked || lead.first_from < broken.from || lead.first_to < broken.to ||
        std::max(lead.first_from - broken.from, lead.first_to - broken.to) > NEARBY) {
        return;
    }
    lead.is_linked = true;
    lead.inherited = broken.legacy();
    learn(text, lead.first_from, lead.first_to);
}

// The broken copy goes on at these offsets.
void copy_tracker::learn(std::string_view text, size_t old_end, size_t new_end) {
    size_t old_at = broken.from;
    size_t new_at = broken.to;

    const size_t indent  = old_at - 1 - std::min(text.find_last_not_of(' ', old_at - 1), old_at - 1);
    const bool is_margin = text[old_at - 1 - indent] == '\n' && new_at > indent && text[new_at - 1 - indent] == '\n' &&
                           text.substr(old_at, old_end - old_at).find_first_not_of(' ') == text.npos &&
                           text.substr(new_at, new_end - new_at).find_first_not_of(" \t>+-#/") == text.npos;
    if (is_margin) {
        old_at -= indent + 1;
        new_at -= indent + 1;
    }
    while (!is_margin && (splits_word(text, old_at) || splits_word(text, new_at)) && old_at > 0 &&
           text[old_at - 1] == text[new_at - 1]) {
        --old_at;
        --new_at;
    }
    while (!is_margin && (splits_word(text, old_end) || splits_word(text, new_end)) &&
           std::max(old_end, new_end) < text.size() && text[old_end] == text[new_end]) {
        ++old_end;
        ++new_end;
    }

    const std::string_view old = text.substr(old_at, old_end - old_at), now = text.substr(new_at, new_end - new_at);
    if (old.empty() || now.empty() || std::max(old.size(), now.size()) > LONGEST_CHANGE || old == now) {
        return;
    }
    const bool is_foreign = static_cast<uint8_t>(old[0]) >= 0x80 && old.size() > 3;
    const bool is_name    = is_foreign || (is_word(old) && !is_digit(old[0]) && now.find(' ') == now.npos);

    // it replaces what was learnt of the same text or at the same place, or else the oldest
    const auto stale = std::find_if(changes.begin(), changes.end() - 1, [&](const change & other) {
        return other.old_size == 0 || other.new_at == new_at || text.substr(other.old_at, other.old_size) == old;
    });
    std::rotate(changes.begin(), stale, stale + 1);
    changes[0] = { old_at, old.size(), new_at, now.size(), is_name || is_margin ? name_odds : OTHER_AGAIN };
}

void copy_tracker::follow(std::string_view text) {
    prompt_size           = prompt_size > 0 ? prompt_size : text.size();
    const bool has_broken = lead.is_alive && !keep_up(text, lead);
    if (lead.weight >= NEAR_BONUS) {
        link(text);
    }
    if (has_broken) {
        if (lead.weight >= LONG_COPY || (lead.inherited > 0 && lead.weight >= NEAR_BONUS)) {
            broken = lead;
        }
        lead = {};
    }
    if (lead.weight >= LONG_COPY) {
        return;
    }
    const copy far = longest_match(text);
    if (far.score() > lead.score()) {
        lead = far;
    }
    // the request may have spelled the new name, and then shows where it ends
    resume(text, lead.score(), !lead.is_alive || lead.to < text.size() || !is_word_byte(text[lead.from]));
}

std::vector<copy_tracker::outlook> copy_tracker::write_on(std::string & text, size_t n_bytes) const {
    std::vector<outlook> outlooks;
    copy                 at = lead;

    // a short match is likely to end soon, and spelling its text takes time
    n_bytes = std::min(n_bytes, LONG_COPY + 8 * at.score());
    while (at.is_alive && outlooks.size() < n_bytes && at.from < text.size()) {
        outlook next = { confidence_of(at), SUREST };
        if (at.from >= FENCE.size() && has_at(text, at.from - FENCE.size(), FENCE) && text[at.from] == '\n') {
            next.ceiling = AFTER_FENCE;
        }
        const std::vector<reading> ways = readings(text, at);
        const std::string_view     done = std::string_view(text).substr(at.to);

        const auto way =
            std::find_if(ways.begin(), ways.end(), [&](const reading & each) { return has_at(each.written, 0, done); });
        if (way != ways.end() && way->change_index >= 0 && done.empty()) {
            next.ceiling = std::fabs(changes[way->change_index].odds);
        }
        const std::string added = way == ways.end() ? text.substr(at.from, 1) : way->written.substr(done.size());
        text += added;
        for (size_t i = 0; i < added.size(); ++i, next.ceiling = SUREST) {
            outlooks.push_back(next);
        }
        at.weight += weight_of(text, at.to, text.size());
        at.from += way == ways.end() ? 1 : way->n_bytes;
        at.to = text.size();
    }
    return outlooks;
}

}  // namespace dspark
