/* Fits a line with Lion, from a bundle that is part of this program. It needs no compiler, no cache
 * folder and no other file. */
#include <kiln/kiln.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_error_message());
  exit(EXIT_FAILURE);
}

static kiln_runtime* open_runtime(void) {
  kiln_options* options;
  kiln_runtime* runtime;
  check(kiln_options_create(0, &options));
  check(kiln_options_set(options, "compile", "never"));
  check(kiln_options_add_bundle(options, kernels, kernels_size));
  check(kiln_runtime_create(options, &runtime));
  kiln_options_destroy(options);
  return runtime;
}

static void set_pair(kiln_call* call, const char* name, float* pair) {
  const int64_t shape[] = {2};
  const kiln_tensor tensor = {.data = pair, .shape = shape, .rank = 1, .dtype = KILN_F32};
  check(kiln_call_set_tensor(call, name, &tensor));
}

int main(void) {
  kiln_runtime* runtime = open_runtime();
  kiln_kernel* lion;
  kiln_call* step;
  check(kiln_kernel_get(runtime, "lion", &lion));
  check(kiln_call_create(lion, &step));

  float line[2] = {0, 0}, gradient[2], momentum[2] = {0, 0};
  set_pair(step, "p", line);
  set_pair(step, "g", gradient);
  set_pair(step, "m", momentum);

  const int steps = 1000;
  for (int done = 0; done < steps; ++done) {
    gradient[0] = gradient[1] = 0;
    for (float x = -2; x <= 2; ++x) {
      const float error = line[0] * x + line[1] - (3 * x - 1);
      gradient[0] += error * x;
      gradient[1] += error;
    }
    check(kiln_call_set_float(step, "lr", 0.02 * (steps - done) / steps));
    check(kiln_call_run(step, NULL));
  }

  uint64_t compiles;
  check(kiln_runtime_stat(runtime, "compiles", &compiles));
  printf("y = %.2f x %+.2f, with %d compiles\n", line[0], line[1], (int)compiles);
  kiln_call_destroy(step);
  kiln_kernel_destroy(lion);
  kiln_runtime_destroy(runtime);
  return EXIT_SUCCESS;
}
