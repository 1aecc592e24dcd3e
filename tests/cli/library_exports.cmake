# Run with -P. LIBRARY exports the public API, and nothing of Kiln's insides or its dependencies.
execute_process(COMMAND "${NM}" --dynamic --defined-only --demangle "${LIBRARY}"
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)

# Each function of kiln.h, and no other name of C's.
file(READ "${CMAKE_CURRENT_LIST_DIR}/../../include/kiln/kiln.h" header)
string(REGEX MATCHALL "\n[a-z][a-z_* ]+ kiln_[a-z_]+\\(" declarations "${header}")
if(NOT declarations MATCHES "kiln_call_run")
  message(FATAL_ERROR "found no functions in kiln.h")
endif()
foreach(declaration IN LISTS declarations)
  string(REGEX REPLACE ".* (kiln_[a-z_]+)\\($" "\\1" function "${declaration}")
  if(NOT listing MATCHES "[0-9a-f]+ T ${function}\n")
    message(FATAL_ERROR "${LIBRARY} does not export ${function}")
  endif()
  string(REPLACE "${CMAKE_MATCH_0}" "" listing "${listing}")
endforeach()

foreach(symbol "kiln::version()" "kiln::Runtime::kernel(" "kiln::Kernel::operator()("
               "kiln::Tensor::with_strides(" "typeinfo for kiln::ArgumentError")
  string(FIND "${listing}" " ${symbol}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "${LIBRARY} does not export ${symbol}")
  endif()
endforeach()

set(public "version|sparse::(Layout|live_blocks)|Options|Runtime|Kernel|Tensor|(Argument|Compile|Device)?Error")
string(APPEND public "|optim::(Optimizer|Schedule|MultiSteps|[a-z_]+)")
string(REGEX REPLACE "[0-9a-f]+ [A-Za-z] ([a-z ]+ for )?kiln::(${public})([:(][^\n]*)?\n" ""
  others "${listing}")
if(NOT others STREQUAL "")
  message(FATAL_ERROR "${LIBRARY} exports more than the public API:\n${others}")
endif()
