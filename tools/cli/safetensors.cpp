#include "tools/cli/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "tools/cli/errors.hpp"

namespace kiln::cli::safetensors {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view metadata_key = "__metadata__";
constexpr std::uint64_t length_size = sizeof(std::uint64_t);
/// The format's own limit.
constexpr std::uint64_t max_header_size = 100'000'000;

constexpr std::array<std::pair<DType, std::string_view>, detail::dtype_table.size()> spellings{{
    {DType::boolean, "BOOL"},
    {DType::i8, "I8"},
    {DType::i16, "I16"},
    {DType::i32, "I32"},
    {DType::i64, "I64"},
    {DType::u8, "U8"},
    {DType::u16, "U16"},
    {DType::u32, "U32"},
    {DType::u64, "U64"},
    {DType::f16, "F16"},
    {DType::bf16, "BF16"},
    {DType::f32, "F32"},
    {DType::f64, "F64"},
    {DType::f8e4m3, "F8_E4M3"},
    {DType::f8e5m2, "F8_E5M2"},
}};

/// What is wrong with a file. The Reader adds which file it is.
class Damage : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Users mistake these for safetensors files, and "a header of 10^18 bytes" would not tell them.
void refuse_other_formats(std::string_view start) {
  if (start.starts_with("version ")) {
    throw Damage("it is a Git LFS pointer; fetch the real file with 'git lfs pull'");
  }
  if (start.starts_with("PK\x03\x04")) {
    throw Damage("it is a zip archive, such as torch.save writes");
  }
}

std::string read_header(const InputFile& file) {
  if (file.size() < length_size) throw Damage(fmt::format("it has only {} bytes", file.size()));
  std::array<char, length_size> start{};
  file.read(0, std::as_writable_bytes(std::span(start)));
  const auto length = std::bit_cast<std::uint64_t>(start);
  if (length > std::min(file.size() - length_size, max_header_size)) {
    refuse_other_formats({start.data(), start.size()});
    throw Damage(
        fmt::format("it claims a header of {} bytes, but the file has {} and the limit is {}",
                    length, file.size(), max_header_size));
  }
  std::string header(length, '\0');
  file.read(length_size, std::as_writable_bytes(std::span(header)));
  return header;
}

std::vector<std::int64_t> sizes_in(const json& fields, const char* key, std::string_view name) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::uint64_t{std::numeric_limits<std::int64_t>::max()};
  };
  const auto list = fields.find(key);
  if (list == fields.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    throw Damage(fmt::format("'{}' of tensor {} is not a list of sizes", key, quote(name)));
  }
  return list->get<std::vector<std::int64_t>>();
}

bool size_fits_shape(const Entry& entry, DType dtype) {
  std::uint64_t size = size_of(dtype);
  for (const std::int64_t extent : entry.shape) {
    if (__builtin_mul_overflow(size, extent, &size)) return false;
  }
  return size == entry.size;
}

Entry parse_entry(const std::string& name, const json& fields) {
  if (!fields.contains("dtype") || !fields["dtype"].is_string()) {
    throw Damage(fmt::format("tensor {} has no dtype", quote(name)));
  }
  const std::vector<std::int64_t> offsets = sizes_in(fields, "data_offsets", name);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw Damage(fmt::format("'data_offsets' of tensor {} is not [begin, end]", quote(name)));
  }
  Entry entry{.name = name,
              .dtype = fields["dtype"].get<std::string>(),
              .shape = sizes_in(fields, "shape", name),
              .offset = static_cast<std::uint64_t>(offsets[0]),
              .size = static_cast<std::uint64_t>(offsets[1] - offsets[0])};
  if (const auto dtype = dtype_named(entry.dtype); dtype && !size_fits_shape(entry, *dtype)) {
    throw Damage(fmt::format("tensor {} has {} bytes, which is not the size of {}[{}]", quote(name),
                             entry.size, name_of(*dtype), fmt::join(entry.shape, ",")));
  }
  return entry;
}

Metadata parse_metadata(const json& fields) {
  if (fields.is_null()) return {};
  const auto is_string = [](const json& value) { return value.is_string(); };
  if (!fields.is_object() || !std::all_of(fields.begin(), fields.end(), is_string)) {
    throw Damage("its metadata is not an object of strings");
  }
  return fields.get<Metadata>();
}

/// Takes each tensor from the parser as it ends, since a finished object hides repeated names.
void parse_header(const std::string& header, std::vector<Entry>& entries, Metadata& metadata) {
  using Event = json::parse_event_t;
  constexpr int depth_of_a_size = 3;
  std::set<std::string> names;
  std::string name;
  const auto take = [&](int depth, Event event, const json& parsed) {
    if (depth == 0 && (event == Event::array_start || event == Event::value)) {
      throw Damage("its header is not a JSON object");
    }
    if (depth > depth_of_a_size) throw Damage("its header is nested too deeply");
    if (depth != 1 || event == Event::object_start || event == Event::array_start) return true;
    if (event == Event::key) {
      name = parsed.get<std::string>();
      if (!names.insert(name).second) throw Damage(fmt::format("it lists {} twice", quote(name)));
      return true;
    }
    if (name == metadata_key) {
      metadata = parse_metadata(parsed);
    } else {
      entries.push_back(parse_entry(name, parsed));
    }
    return false;
  };
  try {
    std::ignore = json::parse(header, take);
  } catch (const json::parse_error& error) {
    throw Damage(fmt::format("its header is not valid JSON, at byte {}", error.byte + length_size));
  } catch (const json::out_of_range&) {
    throw Damage("its header holds a number that is too large");
  }
}

void check_coverage(std::vector<Entry>& entries, std::uint64_t data_size) {
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.offset, e.size); });
  std::uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.offset != end) {
      throw Damage(fmt::format("tensor {} {}", quote(entry.name),
                               entry.offset < end ? "overlaps another" : "comes after a gap"));
    }
    end += entry.size;
  }
  if (end != data_size) {
    throw Damage(fmt::format("its tensors take {} bytes, but {} follow the header{}", end,
                             data_size, end > data_size ? "; was a download cut short?" : ""));
  }
}

std::string header_for(const std::vector<Item>& items, const Metadata& metadata) {
  json fields = json::object();
  if (!metadata.empty()) fields[std::string(metadata_key)] = metadata;
  std::uint64_t end = 0;
  for (const Item& item : items) {
    const std::uint64_t begin = std::exchange(end, end + item.entry.size);
    fields[item.entry.name] = {
        {"dtype", item.entry.dtype}, {"shape", item.entry.shape}, {"data_offsets", {begin, end}}};
  }
  std::string header = fields.dump();
  header.resize((header.size() + length_size - 1) / length_size * length_size, ' ');
  return header;
}

}  // namespace

std::optional<DType> dtype_named(std::string_view spelling) {
  for (const auto& [dtype, name] : spellings) {
    if (name == spelling) return dtype;
  }
  return std::nullopt;
}

std::string_view spelling_of(DType dtype) {
  return std::ranges::find(spellings, dtype, &std::pair<DType, std::string_view>::first)->second;
}

Reader::Reader(const std::filesystem::path& path) : file_(path) {
  try {
    const std::string header = read_header(file_);
    data_start_ = length_size + header.size();
    parse_header(header, entries_, metadata_);
    check_coverage(entries_, file_.size() - data_start_);
  } catch (const Damage& damage) {
    throw Error(
        fmt::format("{} is not a valid safetensors file: {}", quote(path.native()), damage.what()));
  }
  std::ranges::sort(entries_, [](const Entry& a, const Entry& b) {
    return strverscmp(a.name.c_str(), b.name.c_str()) < 0;
  });
}

void Reader::read(const Entry& entry, std::span<std::byte> into) const {
  file_.read(data_start_ + entry.offset, into);
}

void Reader::copy(const Entry& entry, Replacement& to) const {
  constexpr std::uint64_t piece_size = std::uint64_t{1} << 20;
  std::vector<std::byte> piece;
  for (std::uint64_t done = 0; done < entry.size; done += piece.size()) {
    piece.resize(std::min(piece_size, entry.size - done));
    file_.read(data_start_ + entry.offset + done, piece);
    to.append(piece);
  }
}

void write(Replacement& file, std::vector<Item> items, const Metadata& metadata) {
  // Readers map the file, and the format allows no padding: this order aligns every tensor.
  std::ranges::sort(items, {}, [](const Item& item) {
    return std::pair(-std::countr_zero(item.entry.size | length_size),
                     std::string_view(item.entry.name));
  });
  const std::string header = header_for(items, metadata);
  const std::uint64_t length = header.size();
  file.append(std::as_bytes(std::span(&length, 1)));
  file.append(std::as_bytes(std::span(header)));
  for (const Item& item : items) {
    if (item.source != nullptr) {
      item.source->copy(item.entry, file);
    } else {
      file.append(item.bytes);
    }
  }
}

}  // namespace kiln::cli::safetensors
