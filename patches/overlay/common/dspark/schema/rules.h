// A grammar's text as it is written. Equal rules are written once.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace dspark {

class rule_list {
  public:
    // Matches no text.
    static constexpr const char * NOTHING = R"([^\x00-\U0010ffff])";

    // Its name.
    std::string add(const std::string & body);
    std::string add_any_of(const std::vector<std::string> & alternatives);

    // For a rule that refers to itself.
    std::string new_name();
    void        define(const std::string & name, const std::string & body);

    std::string text;

  private:
    std::map<std::string, std::string> names;  // by body
    size_t                             n_names = 0;
};

std::string gbnf_literal(const std::string & text);

// `most` is -1 for any number.
std::string repeated(const std::string & item, int least, int most);

}  // namespace dspark
