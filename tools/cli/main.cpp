#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <functional>
#include <system_error>

#include "kiln/detail/path.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/errors.hpp"
#include "tools/cli/report.hpp"

namespace kiln::cli {
namespace {

constexpr const char* argument_help = R"(Arguments:
  lr=1e-4  flag=true  m=none    a number, a flag, an optional argument left out
  step=1,2,3                    one number for each tensor of a list
  'p=f32[4097,1024]'            a tensor of random values
  'm=f32[4]:0' 'v=f32[4]:0..1'  filled with a constant, or from a range
  'p=f32[8,8],[8]x3'            a list of four tensors
  p=model.safetensors           a list of the file's tensors
  'g=bf16[p]' 'm=[p]:0'         with the shapes of p, in another dtype or the same

Example:
  kiln run lion 'p=f32[4097,1024]' 'g=[p]' 'm=[p]:0' lr=1e-4)";

/// An unset shell variable must not pass for an option that was left out.
std::string refuse_empty(const std::string& value) { return value.empty() ? "it is empty" : ""; }

/// A shell leaves `~` alone in `--inputs=~/file`, and in quotes.
std::string expanded(const std::string& path) { return detail::expand_path(path).native(); }

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", fmt::format("kiln {}", version()));
    app_.require_subcommand(0, 1);
    add_kernels();
    add_command(app_, "check", "Check .kiln files", [&] { return check_files(files_, json_); })
        .add_option("files", files_, "The files")
        ->transform(expanded)
        ->required();
    add_run();
    add_compile();
    add_bench();
    add_tune();
    add_cache();
    add_command(app_, "doctor", "Say what works on this machine, and how to fix the rest",
                [&] { return doctor(json_); });
  }

  int execute(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& help_or_version) {
      return app_.exit(help_or_version);
    } catch (const CLI::ParseError& error) {
      throw UsageError(fmt::format("{}; see --help", error.what()));
    }
    if (action_) return action_();
    fmt::print(stderr, "{}", app_.help());
    return exit_wrong_call;
  }

 private:
  using Action = std::function<int()>;

  CLI::App& add_command(CLI::App& parent, const char* name, const char* description,
                        const Action& action) {
    CLI::App& command = *parent.add_subcommand(name, description);
    command.add_flag("--json", json_, "Print the report as JSON");
    command.callback([this, action] { action_ = action; });
    return command;
  }

  template <typename Destination>
  static CLI::Option& add_value(CLI::App& command, const char* name, const char* placeholder,
                                Destination& destination, const char* description) {
    // Each use of a repeatable option takes one value, so that arguments can follow it.
    return *command.add_option(name, destination, description)
                ->option_text(placeholder)
                ->allow_extra_args(false)
                ->check(refuse_empty);
  }

  template <typename Destination>
  static CLI::Option& add_file(CLI::App& command, const char* name, Destination& destination,
                               const char* description) {
    return *add_value(command, name, "FILE", destination, description).transform(expanded);
  }

  CLI::App& add_call_command(const char* name, const char* description, const Action& action) {
    CLI::App& command = add_command(app_, name, description, action);
    command.footer(argument_help);
    command.add_option("kernel", call_.kernel, "A library kernel, FILE.kiln or FILE.kiln:NAME")
        ->required();
    command.add_option("arguments", call_.arguments, "NAME=VALUE for each parameter");
    add_file(command, "--inputs", call_.inputs,
             "A safetensors file whose tensors are named after parameters");
    add_value(command, "--exclude", "PATTERN", call_.excluded,
              "Leave a model file's matching tensors out of the call; repeatable");
    return command;
  }

  void add_execution_options(CLI::App& command) {
    add_value(command, "--device", "DEVICE", run_.device,
              "cpu, cuda or cuda:N; by default a GPU if one works, or else the CPU");
    add_value(command, "--seed", "N", call_.seed, "The seed of random tensors; by default 0");
  }

  void add_kernels() {
    CLI::App& command = add_command(app_, "kernels", "List the library's kernels", [&] {
      return wants_source_ ? print_library_source(name_, json_) : list_kernels(name_, json_);
    });
    CLI::Option* name = command.add_option("name", name_, "Only this one")->check(refuse_empty);
    command.add_flag("--source", wants_source_, "Print its text, or that of a module it imports")
        ->needs(name);
  }

  void add_run() {
    CLI::App& command =
        add_call_command("run", "Run a kernel once", [&] { return run_call(call_, run_, json_); });
    add_execution_options(command);
    add_value(command, "--output", "[NAME=]FILE", run_.outputs,
              "Save what the kernel wrote, or parameter NAME as a model file; repeatable");
    command.add_flag("--check", run_.check, "Compare the results with the interpreter's");
  }

  void add_compile() {
    CLI::App& command = add_call_command(
        "compile", "Put the binaries of a call or a manifest into the cache or a bundle",
        [&] { return compile_call(call_, compile_, json_); });
    CLI::Option* kernel = command.get_option("kernel")->required(false);
    command.get_option("--inputs")->needs(kernel);
    command.get_option("--exclude")->needs(kernel);
    add_value(
        command, "--target", "TARGET", compile_.targets,
        "Such as cpu, x86-64-v3 or sm_90a; repeatable; by default the one that run would use");
    CLI::Option& emit =
        add_value(command, "--emit", "STAGE", compile_.stage,
                  "Print a stage instead, such as parsed, scheduled, source, assembly or all");
    CLI::Option* explain =
        command
            .add_flag("--explain", compile_.explain,
                      "Also report how each grid was compiled, and the fast paths that it missed")
            ->needs(kernel)
            ->excludes(&emit);
    add_file(command, "--manifest", compile_.manifests,
             "What KILN_RECORD wrote, a manifest of your own, or a bundle; repeatable")
        .excludes(&emit, explain);
    add_value(command, "--request", "LINE", compile_.requests,
              "One more line of a manifest; repeatable")
        .excludes(&emit, explain);
    CLI::Option* output =
        add_file(command, "-o,--output", compile_.output, "Write a bundle, and not the cache")
            .excludes(&emit, explain);
    command.add_flag("--exact", compile_.is_exact, "Leave the fallbacks out of the bundle")
        ->needs(output);
    add_file(command, "--depfile", compile_.depfile, "Write the bundle's inputs as a rule for make")
        .needs(output);
    add_value(command, "-j,--jobs", "N", compile_.jobs,
              "Compiles at once; by default one for each core")
        .check(CLI::Range(1, 1024));
  }

  void add_bench() {
    add_execution_options(add_call_command("bench", "Time a call beside a plain copy",
                                           [&] { return bench_call(call_, run_.device, json_); }));
  }

  void add_tune() {
    add_execution_options(
        add_call_command("tune", "Find a call's fastest schedule, and keep it in the cache",
                         [&] { return tune_call(call_, run_.device, json_); }));
  }

  CLI::App& add_cache_command(CLI::App& cache, const char* name, const char* description,
                              int (*action)(const CacheRequest&, bool)) {
    CLI::App& command =
        add_command(cache, name, description, [this, action] { return action(cache_, json_); });
    add_file(command, "--bundle", cache_.bundle, "Read a bundle, and not the cache folder");
    return command;
  }

  CLI::App& add_filters(CLI::App& command) {
    add_value(command, "--kernel", "PATTERN", cache_.kernel,
              "Only kernels of this name, such as 'adam*'");
    add_value(command, "--target", "PATTERN", cache_.target, "Only this target, such as 'sm_*'");
    add_value(command, "--toolchain", "PATTERN", cache_.toolchain,
              "Only what this compiler made, such as 'NVRTC 12'");
    add_value(command, "--match", "TEXT", cache_.match,
              "Only calls that hold this text, such as p=bf16");
    command.add_flag("--other-builds", cache_.other_builds,
                     "Only what this build of Kiln cannot use");
    return command;
  }

  static void add_id(CLI::App& command, const char* name, std::optional<std::string>& id,
                     const char* description) {
    command.add_option_function<std::string>(
        name, [&id](const std::string& given) { id = given; }, description);
  }

  void add_cache() {
    CLI::App& cache = *app_.add_subcommand("cache", "Inspect the disk cache or a bundle");
    cache.require_subcommand(0, 1);
    CLI::App& list = add_filters(add_cache_command(cache, "ls", "List the entries", list_cache));
    add_value(list, "--sort", "ORDER", cache_.sort, "call (the default), target, size, used or id")
        .check(CLI::IsMember({"call", "target", "size", "used", "id"}));
    list.add_flag("--reverse", cache_.reverse, "Turn the order around");

    CLI::App& show = add_cache_command(
        cache, "show", "Print an entry's key and generated source, or a bundle's manifest",
        show_cache_entry);
    add_id(show, "id", cache_.id, "An entry's id, or the start of it");
    add_file(show, "--extract", cache_.extract, "Save the entry's binary");

    add_filters(add_cache_command(cache, "stats", "Sum up the entries", sum_up_cache));
    CLI::App& why = add_cache_command(
        cache, "why", "Say how an entry differs from its nearest neighbour", explain_cache_entry);
    add_id(why, "id", cache_.id, "By default the entry that was used last");
    add_id(why, "other", cache_.other_id, "The entry to compare it with, in place of the nearest");
    add_cache_command(cache, "verify", "Find damaged entries", verify_cache);

    CLI::App& prune = add_filters(add_cache_command(
        cache, "prune", "Remove what is damaged, over a limit, or chosen by filters and age",
        prune_cache));
    add_value(prune, "--older-than", "AGE", cache_.older_than,
              "Only what was last used so long ago, such as 30d");
    add_value(prune, "--max-size", "SIZE", cache_.max_size,
              "Keep the most recently used, up to a size such as 500M");
    add_value(prune, "--max-entries", "N", cache_.max_entries,
              "Keep the most recently used, up to a count");
    for (CLI::App* command :
         {&prune, &add_cache_command(cache, "clear", "Remove every entry", clear_cache)}) {
      command->add_flag("--dry-run", cache_.is_dry_run, "List what would go, and remove nothing");
    }
  }

  CLI::App app_{"Kiln compiles kernels for the CPU and NVIDIA GPUs, caches them, and runs them.",
                "kiln"};
  Action action_;
  bool json_ = false;
  std::string name_;
  bool wants_source_ = false;
  std::vector<std::string> files_;
  CacheRequest cache_;
  CallRequest call_;
  RunRequest run_;
  CompileRequest compile_;
};

int fail(std::string_view message, int exit_code) {
  std::fflush(stdout);
  std::fputs(("kiln: " + printable_lines(message)).c_str(), stderr);
  return exit_code;
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) {
  using namespace kiln::cli;
  // Passing a limit on file size is then a failed write, which removes its temporary file.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    const int exit_code = CommandLine().execute(argc, argv);
    if (std::fflush(stdout) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot write the report");
    }
    return exit_code;
  } catch (const UsageError& error) {
    return fail(error.what(), exit_wrong_call);
  } catch (const kiln::ArgumentError& error) {
    return fail(error.what(), exit_wrong_call);
  } catch (const std::bad_alloc&) {
    return fail("out of memory", exit_failure);
  } catch (const std::exception& error) {
    return fail(error.what(), exit_failure);
  }
}
