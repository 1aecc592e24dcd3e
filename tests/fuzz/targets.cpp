#include "tests/fuzz/targets.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <stdexcept>

#include "cache/bundle.hpp"
#include "cache/encoding.hpp"
#include "ir/parse.hpp"
#include "ir/print.hpp"
#include "kiln/detail/internal_error.hpp"
#include "src/runtime/deploy/manifest.hpp"
#include "tools/cli/safetensors.hpp"

namespace kiln::test::fuzz {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

// Without the library, whose prelude would take most of each run.
void read_kernel(std::string_view input) {
  const auto no_library = [](std::string_view) { return std::optional<std::string_view>(); };
  for (const ir::Kernel& kernel : ir::parse_text({"fuzz.kiln", std::string(input)}, no_library)) {
    require(ir::print(kernel).starts_with("kernel "), "a kernel does not print");
  }
}

std::vector<std::string> kernel_seeds() {
  std::vector<std::string> seeds{
      R"(const LIMIT = 0x1p-3
fn twice(a: f32, flag: bool) -> (f32, i32) { var b = -a if flag { b = a + a } return b, 1 }
kernel k<T: f16 | bf16, U: any>(a: inout T[*n], b: U[4 | 1, const w]?, s: each u64 = 1_0) {
  require present(b) or T != U, "no b for {}", s
  scratch peaks: f32[n / 64 + 1]
  each i, block in n by 64 {
    var x, count = twice(f32(a[i]), i % 2 == 0)
    for j in 0..count { x *= LIMIT } // comment
    peaks[block] = block_max(x)
    reduce total = sum(x)
  }
  each i in n { a[i] = T(select(total > 0, peaks[i >> 6], bitcast(f32, ~u32(s)))) }
})",
      R"(kernel tiles(x: f16[m, const n], y: out f32[m, n], t: inout f32[n], const few: bool = m <= 8) {
  grid i in m / 16, j in target_processors() schedule warps = 1, overlap = few {
    let down, across = i * 16 + row_index(16), column_index(n)
    let tile = x[down, across where down > j]
    var sum = broadcast(f32(0), n, n)
    for k in 0..j { sum = dot(transpose(tile), tile, sum) }
    y[down, across] = fast_exp2(sum - row_max(sum))
    atomic_add(t[across], column_sum(sum))
    print "{}", j
    assert j >= 0
  }
})"};
  seeds.emplace_back(kernels::module_text("math").value());
  return seeds;
}

/// A mutation would never get past a checksum, so the input is what the checksum covers.
std::string sealed(std::string_view bytes) { return std::string(bytes) + cache::digest(bytes); }

std::string unsealed(const std::string& bytes) {
  return bytes.substr(0, bytes.size() - cache::digest_length);
}

cache::Entry sample_entry(const std::string& dtype) {
  return {
      {{{"kernel", "lion"}, {"arg.p", dtype}}}, {{"toolchain", "LLVM"}}, "plan", "text", "code"};
}

void read_entry(std::string_view input) {
  const std::string bytes = sealed(input);
  require(encode(cache::decode(bytes)) == bytes, "an entry changes when it is stored again");
}

std::vector<std::string> entry_seeds() { return {unsealed(encode(sample_entry("f32[*]")))}; }

/// The input is an index, then a line "--", then an entry. It is also read as it stands.
void read_bundle(std::string_view input) {
  constexpr std::string_view divider = "\n--\n";
  std::string bytes(input);
  if (const std::size_t at = input.find(divider); at != std::string_view::npos) {
    cache::Encoder head("kiln-bdl");
    head.number(1);
    head.number(at + cache::digest_length);
    bytes = std::move(head).seal() + sealed(input.substr(0, at)) +
            sealed(input.substr(at + divider.size()));
  }
  const cache::Bundle bundle(bytes);
  for (const auto& [id, item] : bundle.items()) {
    require(bundle.find(item.key) != nullptr, "a bundle does not find its own key");
    const cache::Listed listed = bundle.inspect(item);
    require(listed.entry ? listed.entry->key == item.key : !listed.problem.empty(),
            "an item is neither its key's entry nor a problem");
  }
}

std::vector<std::string> bundle_seeds() {
  constexpr std::size_t head = 56;
  const cache::Entry entry = sample_entry("f32[*]");
  const std::string one = cache::encode_bundle({{"targets", "sm_80"}}, "lion", {entry});
  const std::string index = one.substr(head, one.size() - head - encode(entry).size());
  return {unsealed(index) + "\n--\n" + unsealed(encode(entry)),
          cache::encode_bundle({}, "", {entry, sample_entry("bf16[*]")})};
}

std::optional<std::string_view> small_library(std::string_view name) {
  if (name == "scale") {
    return "kernel scale<T: float, U: any>(x: inout T[*n], y: U[*n]?, by: f64, seed: each u64?,"
           " const c: f32 = 1, const k: i8?) {}";
  }
  if (name == "_one") return "const ONE = 1";
  if (name != "rows") return std::nullopt;
  return "kernel rows<T: f16 | f32>(x: T[m, const w], b: T[m | 1, w | 1]?, y: out T[m, w],"
         " const few: bool = m <= 8) { grid i in m { let c = column_index(w)"
         " y[i, c] = select(few, x[i, c], b[i, c]) } }";
}

void read_manifest(std::string_view input) {
  runtime::deploy::Manifest manifest(small_library), again(small_library);
  manifest.add(input, "fuzz", std::nullopt);
  try {
    again.add(manifest.text(), "again", std::nullopt);
  } catch (const Error& error) {
    require(false, error.what());
  }
  require(again.text() == manifest.text(), "a manifest changes when it is written again");
}

std::vector<std::string> manifest_seeds() {
  return {"\xef\xbb\xbfkiln-manifest 1\r\n# comment\r\n\r\nscale T=half|torch.bfloat16  # more\n",
          "scale T=f16|f32 U=T y=none|[x] x=[4, 8]:0 by=f32[] single|list",
          "+ scale x=f32 seed=0 c=nan(0x7fc00001) k=-3 strided4 list;\n+ scale x=f",
          "rows x=f32:strided b=f32:unit-stride:one-row:one-column w=64 few=true",
          "rows 'x=f16[4,32]' y=x m=4",
          "rows T=f32 w=8 tuned 'sm_90a H100' 'm=8' 'warps=4'",
          R"(@a:k n=1|2
+ @a "kernel k(x: out i8[const n]) {\n x[0] = 1\x3b } // \\ \"";)",
          "kiln-manifest 2\n@c format=2 'import _one kernel k(x: out f32[]) { x[] = ONE }'\n@c",
          "@d 'import blockwise kernel k(x: out u8[]) { x[] = 1 }'\n@d",
          "@b 'import _1 kernel k(x: out f32[]) { x[] = ONE }' 'import _0 const ONE = 1'\n@b"};
}

void read_safetensors(std::string_view input) {
  static const int file = memfd_create("input", 0);
  require(
      ftruncate(file, 0) == 0 && pwrite(file, input.data(), input.size(), 0) == std::ssize(input),
      "cannot write the input");
  const cli::safetensors::Reader reader("/proc/self/fd/" + std::to_string(file));
  for (const cli::safetensors::Entry& entry : reader.entries()) {
    require(entry.size <= input.size(), "a tensor is larger than its file");
    std::vector<std::byte> bytes(entry.size);
    reader.read(entry, bytes);
  }
}

std::vector<std::string> safetensors_seeds() {
  const std::string header =
      R"({"__metadata__":{"format":"pt"},"h.2":{"dtype":"F32","shape":[2,1],"data_offsets":[0,8]},)"
      R"("h.10":{"dtype":"F8_E8M0","shape":[],"data_offsets":[8,9]}})";
  const std::uint64_t size = header.size();
  return {std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + "123456789"};
}

}  // namespace

bool Target::accepts(std::string_view input) const {
  try {
    read(input);
    return true;
  } catch (const detail::InternalError&) {
    throw;
  } catch (const Error&) {
    return false;
  }
}

const std::vector<Target>& targets() {
  static const std::vector<Target> all{{"kernel", read_kernel, kernel_seeds},
                                       {"entry", read_entry, entry_seeds},
                                       {"bundle", read_bundle, bundle_seeds},
                                       {"manifest", read_manifest, manifest_seeds},
                                       {"safetensors", read_safetensors, safetensors_seeds}};
  return all;
}

}  // namespace kiln::test::fuzz
