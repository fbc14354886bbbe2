// How ranks find each other. A communicator uses its store only while it is constructed.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace car {

/// A key-value map that all ranks of one group see. Keys and values are small; values are binary.
/// One store serves any number of communicators, if all ranks construct them in the same order.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;

  /// Returns nothing if the key is not there yet, and does not wait for it.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

/// A store in a directory that all ranks can reach. The caller creates and removes the directory.
class FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path directory);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  std::filesystem::path directory_;
};

}  // namespace car
