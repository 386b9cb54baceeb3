#include "split.h"

#include "unicode.h"

namespace dspark {

namespace {

enum char_kind { KIND_LETTER, KIND_NUMBER, KIND_SPACE, KIND_OTHER, KIND_NONE };

// A stretch of text that a pattern sees as the whole. Each method returns the end of a match that starts at `at`.
struct text_piece {
    const word_splitter::characters & text;
    size_t                            end;

    uint32_t character(size_t at) const { return at < end ? text[at] : 0; }

    bool is_newline(size_t at) const { return character(at) == '\r' || character(at) == '\n'; }

    char_kind kind(size_t at) const {
        if (at >= end) {
            return KIND_NONE;
        }
        const unicode_cpt_flags flags = unicode_cpt_flags_from_cpt(text[at]);
        return flags.is_letter     ? KIND_LETTER :
               flags.is_number     ? KIND_NUMBER :
               flags.is_whitespace ? KIND_SPACE :
                                     KIND_OTHER;
    }

    size_t run(size_t at, char_kind wanted, size_t longest = SIZE_MAX) const {
        for (; longest > 0 && kind(at) == wanted; longest--) {
            at++;
        }
        return at;
    }

    // 's|'t|'re|'ve|'m|'ll|'d
    size_t contraction(size_t at, bool ignores_case) const {
        constexpr uint32_t LONG_S = 0x17f;  // whose capital is S

        const auto letter = [&](size_t offset) {
            const uint32_t c = character(at + offset);
            return !ignores_case ? c : c == LONG_S ? 's' : c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
        };
        if (character(at) != '\'') {
            return at;
        }
        const uint32_t a = letter(1), b = letter(2);
        if (a == 's' || a == 't' || a == 'm' || a == 'd') {
            return at + 2;
        }
        return ((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l') ? at + 3 : at;
    }

    // \s+(?!\S)|\s+
    size_t spaces(size_t at) const {
        const size_t stop = run(at, KIND_SPACE);
        return stop < end && stop > at + 1 ? stop - 1 : stop;
    }

    size_t gpt2_word(size_t at) const {
        if (const size_t stop = contraction(at, false); stop > at) {
            return stop;
        }
        const size_t    first = at + (character(at) == ' ');
        const char_kind found = kind(first);
        return found == KIND_SPACE || found == KIND_NONE ? spaces(at) : run(first, found);
    }

    size_t llama3_word(size_t at, size_t n_digits) const {
        if (const size_t stop = contraction(at, true); stop > at) {
            return stop;
        }
        const char_kind found = kind(at);
        if (found == KIND_NUMBER) {
            return run(at, KIND_NUMBER, n_digits);
        }
        // [^\r\n\p{L}\p{N}]?\p{L}+
        if (found == KIND_LETTER || (!is_newline(at) && kind(at + 1) == KIND_LETTER)) {
            return run(at + 1, KIND_LETTER);
        }
        // " ?[^\s\p{L}\p{N}]+[\r\n]*"
        if (const size_t first = at + (character(at) == ' '); kind(first) == KIND_OTHER) {
            size_t stop = run(first, KIND_OTHER);
            while (is_newline(stop)) {
                stop++;
            }
            return stop;
        }
        // \s*[\r\n]+
        for (size_t stop = run(at, KIND_SPACE); stop > at; stop--) {
            if (is_newline(stop - 1)) {
                return stop;
            }
        }
        return spaces(at);
    }
};

constexpr const char * GPT2_PATTERN = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S))";

std::string llama3_pattern(const char * digits) {
    return std::string(R"((?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?\p{L}+|)") +
           digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

}  // namespace

std::optional<word_splitter> word_splitter::of(const std::vector<std::string> & patterns) {
    struct known_patterns {
        std::vector<std::string> patterns;
        size_t                   n_digits_apart, n_digits_word;
    };

    static const known_patterns all[] = {
        { { R"(\p{N}{1,3})", llama3_pattern(R"(\p{N}+)") }, 3, SIZE_MAX }, // MiniCPM5
        { { R"(\p{N})", GPT2_PATTERN },                     1, 0        }, // SmolLM
        { { llama3_pattern(R"(\p{N}{1,3})") },              0, 3        }, // Llama 3, LFM2, DBRX
        { { llama3_pattern(R"(\p{N})") },                   0, 1        }, // Qwen2
        { { GPT2_PATTERN },                                 0, 0        },
    };
    for (const known_patterns & known : all) {
        if (known.patterns == patterns) {
            word_splitter splitter;
            splitter.n_digits_apart = known.n_digits_apart;
            splitter.n_digits_word  = known.n_digits_word;
            return splitter;
        }
    }
    return {};
}

void word_splitter::split(const characters & text, const std::function<void(size_t, size_t)> & on_word) const {
    const text_piece whole = { text, text.size() };
    for (size_t at = 0; at < text.size();) {
        text_piece piece = whole;
        if (n_digits_apart > 0) {
            piece.end = whole.run(at, KIND_NUMBER, n_digits_apart);
            if (piece.end == at) {
                while (piece.end < text.size() && whole.kind(piece.end) != KIND_NUMBER) {
                    piece.end++;
                }
            }
        }
        while (at < piece.end) {
            const size_t stop = n_digits_word > 0 ? piece.llama3_word(at, n_digits_word) : piece.gpt2_word(at);
            on_word(at, stop);
            at = stop;
        }
    }
}

}  // namespace dspark
