// Packs strings and plain structs into one set-up message, and unpacks them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "car/errors.h"

namespace car {

class MessageWriter {
 public:
  template <class T>
    requires std::is_trivially_copyable_v<T>
  MessageWriter& put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
    return *this;
  }

  MessageWriter& putText(std::string_view text) {
    put(uint64_t{text.size()});
    bytes_ += text;
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

/// A reader does not own its message. It throws Error on reading past the end.
class MessageReader {
 public:
  explicit MessageReader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T get() {
    T value;
    take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  std::string getText() { return std::string(take(get<uint64_t>())); }

  bool done() const { return rest_.empty(); }

 private:
  std::string_view take(size_t bytes) {
    if (bytes > rest_.size()) {
      throw Error("a set-up message was cut short; do all ranks run the same release?");
    }
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace car
