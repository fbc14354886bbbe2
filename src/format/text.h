// A helper that builds the text of messages.
#pragma once

#include <sstream>
#include <string>

namespace car {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace car
