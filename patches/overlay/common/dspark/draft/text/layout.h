// Guesses the white space that a reply will put where its grammar leaves that open.
#pragma once

#include <string>
#include <string_view>

namespace dspark {

constexpr std::string_view WHITE_SPACE = " \n\t\r";

inline bool is_white_space(char byte) {
    return WHITE_SPACE.find(byte) != WHITE_SPACE.npos;
}

struct space_guess {
    std::string text;
    bool        is_usual = true;  // false if the reply has not shown its habit yet
};

// What is still to come between the text, which may end in white space already, and the byte `next`.
space_guess space_before(std::string_view text, char next);

}  // namespace dspark
