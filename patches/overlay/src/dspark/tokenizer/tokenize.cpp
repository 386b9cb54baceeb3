// Byte-level BPE, one word at a time. Stock holds several copies of all words, at about 50 times the text's size.
#include "dspark/hooks.h"
#include "llama-vocab.h"
#include "split.h"
#include "unicode.h"

#include <array>
#include <queue>

namespace dspark {

namespace {

// A vocabulary spells each byte as a printable character.
const std::string & spelling_of(uint8_t byte) {
    static const auto spellings = [] {
        std::array<std::string, 256> all;
        for (size_t i = 0; i < all.size(); i++) {
            all[i] = unicode_byte_to_utf8(i);
        }
        return all;
    }();
    return spellings[byte];
}

// A symbol is known by the offset in the word at which it starts.
class word_merger {
  public:
    explicit word_merger(const llama_vocab & vocab) : vocab(vocab) {}

    std::string word;

    void append_tokens(std::vector<llama_token> & output) {
        if (vocab.get_ignore_merges()) {
            // A word that spells a control token, such as /think, gets here only where it is meant as text.
            if (const llama_token whole = vocab.text_to_token(word);
                whole != LLAMA_TOKEN_NULL && !vocab.is_control(whole)) {
                output.push_back(whole);
                return;
            }
        }
        merge();
        for (uint32_t at = 0; at < word.size(); at = symbols[at].end) {
            // As in the tokenizers package, a byte that the vocabulary lacks has no token.
            if (const llama_token token = vocab.text_to_token(word.substr(at, symbols[at].end - at));
                token != LLAMA_TOKEN_NULL) {
                output.push_back(token);
            }
        }
    }

  private:
    struct symbol {
        uint32_t previous, end;  // the end is 0 once it has been merged away
    };

    struct pair {
        int      rank;
        uint32_t start, end;

        bool operator<(const pair & other) const {
            return rank != other.rank ? rank > other.rank : start > other.start;
        }
    };

    void offer(uint32_t start) {
        const uint32_t middle = symbols[start].end;
        if (middle < word.size()) {
            const uint32_t end = symbols[middle].end;
            const int rank = vocab.find_bpe_rank(word.substr(start, middle - start), word.substr(middle, end - middle));
            if (rank >= 0) {
                pairs.push({ rank, start, end });
            }
        }
    }

    void merge() {
        symbols.resize(word.size() + 1);
        for (uint32_t at = 0; at < word.size(); at = symbols[at].end) {
            symbols[at].end                   = at + unicode_len_utf8(word[at]);
            symbols[symbols[at].end].previous = at;
        }
        for (uint32_t at = 0; at < word.size(); at = symbols[at].end) {
            offer(at);
        }
        while (!pairs.empty()) {
            const pair best = pairs.top();
            pairs.pop();
            const uint32_t middle = symbols[best.start].end;
            if (middle == 0 || middle >= best.end || symbols[middle].end != best.end) {
                continue;  // one of the two has been merged since
            }
            symbols[middle].end        = 0;
            symbols[best.start].end    = best.end;
            symbols[best.end].previous = best.start;
            if (best.start > 0) {
                offer(symbols[best.start].previous);
            }
            offer(best.start);
        }
    }

    const llama_vocab &       vocab;
    std::vector<symbol>       symbols;
    std::priority_queue<pair> pairs;
};

}  // namespace

bool hooks::tokenize_by_word(const llama_vocab &              vocab,
                             const std::vector<std::string> & patterns,
                             const std::string &              text,
                             std::vector<llama_token> &       output) {
    const auto splitter = word_splitter::of(patterns);
    if (!splitter) {
        return false;
    }
    const auto  characters = unicode_cpts_from_utf8(text);
    word_merger merger(vocab);
    splitter->split(characters, [&](size_t start, size_t end) {
        merger.word.clear();
        for (size_t at = start; at < end; at++) {
            for (const char byte : unicode_cpt_to_utf8(characters[at])) {
                merger.word += spelling_of(byte);
            }
        }
        merger.append_tokens(output);
    });
    return true;
}

}  // namespace dspark
