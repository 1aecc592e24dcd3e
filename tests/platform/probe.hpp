#pragma once

#include <cstdio>
#include <filesystem>
#include <initializer_list>
#include <string>

#include "tests/support/catch.hpp"

namespace kiln::test {

/// Runs probe.cpp's steps in a new process that has only the NAME=VALUE pairs of `environment`,
/// requires it to survive, and gives what it printed.
inline std::string probe(std::initializer_list<std::string> environment,
                         std::initializer_list<std::string> steps,
                         const std::filesystem::path& program = KILN_PROBE) {
  // The leak checker cannot stop the threads that a forked child has lost.
  std::string command = "env -i ASAN_OPTIONS=detect_leaks=0";
  for (const std::string& pair : environment) command += " '" + pair + "'";
  command += " '" + program.native() + "'";
  for (const std::string& step : steps) command += " '" + step + "'";

  std::FILE* pipe = popen((command + " 2>&1").c_str(), "r");
  REQUIRE(pipe != nullptr);
  std::string output;
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) output += static_cast<char>(letter);
  INFO(command << '\n' << output);
  REQUIRE(pclose(pipe) == 0);
  return output;
}

/// Copies a file, making its folders, and gives the new path.
inline std::string install(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::filesystem::create_directories(to.parent_path());
  std::filesystem::copy(from, to);
  return to;
}

}  // namespace kiln::test
