// Follows a reply that copies an earlier part of its text, though not byte for byte: it may escape the text for JSON or
// undo that, leave out line numbers, and make the same change again and again.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace dspark {

// It holds offsets into one text, which may only grow between calls. It is cheap to copy, for looking ahead.
class copy_tracker {
  public:
    // Of one byte that is expected.
    struct outlook {
        float confidence;  // a logit, if a token starts here
        float ceiling;     // on the confidence of any token that holds it
    };

    // The first call marks the end of the prompt.
    void follow(std::string_view text);

    // Appends up to about `n_bytes` that would come next, and returns an outlook for each.
    std::vector<outlook> write_on(std::string & text, size_t n_bytes) const;

    // Where the next byte would come from, if the copy is between two bytes of its source.
    size_t source(std::string_view text) const { return lead.is_alive && lead.to == text.size() ? lead.from : 0; }

  private:
    enum class quoting { SAME, ESCAPED, UNESCAPED };

    struct copy {
        bool    is_alive     = false;
        size_t  from         = 0;  // the source's next byte
        size_t  to           = 0;  // the copy's
        size_t  weight       = 0;  // of what has been copied
        size_t  head_start   = 0;  // the weight that it gets for going on near an earlier copy
        size_t  inherited    = 0;  // that copy's, which it earns back
        quoting style        = quoting::SAME;
        bool    skips_margin = false;

        size_t first_from = 0, first_to = 0;  // where it began
        bool   is_linked = false;             // to the broken copy, by a change

        size_t score() const;
        size_t legacy() const;  // what a copy that goes on from this one inherits
    };

    struct change {
        size_t old_at = 0, old_size = 0, new_at = 0, new_size = 0;
        float  odds     = 0.0f;  // as a logit, that it is made the next time too
        bool   is_tried = false;
    };

    // One way to copy the source's next bytes.
    struct reading {
        size_t      n_bytes;
        std::string written;
        quoting     style;
        int         change_index = -1;
        bool        is_changed   = false;
    };

    std::vector<reading> readings(std::string_view text, const copy & at) const;

    float confidence_of(const copy & at) const;

    bool keep_up(std::string_view text, copy & at);
    copy copy_at(std::string_view text, size_t end, size_t n_matched) const;
    copy longest_match(std::string_view text) const;
    void resume(std::string_view text, size_t score_to_beat, bool is_word_whole);
    void link(std::string_view text);
    void learn(std::string_view text, size_t old_end, size_t new_end);

    size_t prompt_size = 0;
    float  name_odds   = 2.0f;  // for a new change of a name, which follow how the earlier ones fared

    copy lead;
    copy broken;                    // the latest long copy, where it parted from its source

    std::array<change, 6> changes;  // the latest first
};

}  // namespace dspark
