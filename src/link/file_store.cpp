#include <fstream>
#include <iterator>

#include "car/errors.h"
#include "car/store.h"
#include "format/text.h"
#include "link/posix.h"

namespace car {
namespace {

std::string fileNameOf(const std::string& key) {
  std::string name = "key-";
  for (const char letter : key) {
    name += letter == '/' || letter == '%' ? concat("%", int{letter}) : std::string(1, letter);
  }
  return name;
}

}  // namespace

FileStore::FileStore(std::filesystem::path directory) : directory_(std::move(directory)) {
  if (!std::filesystem::is_directory(directory_)) {
    throw std::invalid_argument(concat("directory ", directory_, " does not exist"));
  }
}

void FileStore::set(const std::string& key, const std::string& value) {
  // Renaming keeps readers from seeing half a value.
  const std::filesystem::path draft = directory_ / ("draft-" + randomToken(8));
  std::ofstream file(draft, std::ios::binary);
  file << value;
  file.close();
  if (!file) {
    throw Error(concat("cannot write ", draft));
  }
  std::filesystem::rename(draft, directory_ / fileNameOf(key));
}

std::optional<std::string> FileStore::get(const std::string& key) {
  std::ifstream file(directory_ / fileNameOf(key), std::ios::binary);
  if (!file) {
    return std::nullopt;
  }
  return std::string(std::istreambuf_iterator<char>(file), {});
}

}  // namespace car
