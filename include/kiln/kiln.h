/* Kiln for C, and for any language that can call C. This ABI only ever grows: no function, value
 * or struct below will change.
 *
 *   kiln_runtime* runtime;  kiln_runtime_create(NULL, &runtime);
 *   kiln_kernel* lion;      kiln_kernel_get(runtime, "lion", &lion);
 *   kiln_call* step;        kiln_call_create(lion, &step);
 *   kiln_call_set_tensor(step, "p", &p);  ...  kiln_call_set_float(step, "lr", 1e-4);
 *   if (kiln_call_run(step, stream) != KILN_OK) puts(kiln_error_message());
 *
 * No exception leaves these functions. One that fails sets the handle that it would have made to
 * NULL. Handles may be destroyed in any order, and destroying NULL does nothing. Runtimes and
 * kernels may be used by many threads at once; options and calls by one at a time. */
#ifndef KILN_KILN_H
#define KILN_KILN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct kiln_options kiln_options;
typedef struct kiln_runtime kiln_runtime;
typedef struct kiln_kernel kiln_kernel;
typedef struct kiln_call kiln_call;

typedef int32_t kiln_status;
enum {
  KILN_OK = 0,
  KILN_ERROR = 1,
  /* A call does not fit its kernel, or a pointer is null. Nothing has been written. */
  KILN_ARGUMENT_ERROR = 2,
  /* Kernel text is wrong, or a compiler is missing, forbidden or has failed. */
  KILN_COMPILE_ERROR = 3,
  KILN_DEVICE_ERROR = 4,
  KILN_OUT_OF_MEMORY = 5
};

enum {
  KILN_BOOL = 1,
  KILN_I8 = 2,
  KILN_I16 = 3,
  KILN_I32 = 4,
  KILN_I64 = 5,
  KILN_U8 = 6,
  KILN_U16 = 7,
  KILN_U32 = 8,
  KILN_U64 = 9,
  KILN_F16 = 10,
  KILN_BF16 = 11,
  KILN_F32 = 12,
  KILN_F64 = 13,
  /* float8_e4m3fn and float8_e5m2 in PyTorch and JAX. */
  KILN_F8E4M3 = 14,
  KILN_F8E5M2 = 15
};

enum { KILN_CPU = 0, KILN_CUDA = 1 };

enum { KILN_READ_ONLY = 1 };

/* Describes memory that the host owns. What is left zero means dense, writable and on the CPU. */
typedef struct kiln_tensor {
  void* data;
  const int64_t* shape;
  /* In elements. NULL for row-major order. */
  const int64_t* strides;
  int32_t rank;
  int32_t dtype;
  /* KILN_CPU or KILN_CUDA. */
  int32_t device;
  int32_t device_index;
  /* 0 or KILN_READ_ONLY. */
  uint64_t flags;
} kiln_tensor;

/* Such as "0.1.0". */
const char* kiln_version(void);
/* The cause of this thread's last failure. It lasts until the next one. */
const char* kiln_error_message(void);

/* Starts from the KILN_* variables, or with `use_environment` 0 from no cache folder at all. */
kiln_status kiln_options_create(int use_environment, kiln_options** options);
/* `name` is a member of kiln::Options, and `value` is written as for its variable, as in
 * ("compile", "never"). */
kiln_status kiln_options_set(kiln_options* options, const char* name, const char* value);
/* The bytes must last until the runtime has been made. */
kiln_status kiln_options_add_bundle(kiln_options* options, const void* bytes, size_t size);
/* Receives each warning and log line in place of standard error, on any thread. */
kiln_status kiln_options_set_message_handler(kiln_options* options,
                                             void (*handler)(const char* line, void* context),
                                             void* context);
void kiln_options_destroy(kiln_options* options);

/* With NULL for `options`, they come from the environment. */
kiln_status kiln_runtime_create(const kiln_options* options, kiln_runtime** runtime);
/* `name` is "compiles", "disk_hits" or "launches". */
kiln_status kiln_runtime_stat(const kiln_runtime* runtime, const char* name, uint64_t* count);
/* Fails if a GPU has found that a `require` fails, as the next call would. It waits for nothing. */
kiln_status kiln_runtime_check(const kiln_runtime* runtime);
void kiln_runtime_destroy(kiln_runtime* runtime);

/* A kernel of the library, of a file, or of a text. For the last two `name` may be NULL, unless
 * they hold several. */
kiln_status kiln_kernel_get(const kiln_runtime* runtime, const char* name, kiln_kernel** kernel);
kiln_status kiln_kernel_load(const kiln_runtime* runtime, const char* path, const char* name,
                             kiln_kernel** kernel);
kiln_status kiln_kernel_parse(const kiln_runtime* runtime, const char* text, const char* name,
                              kiln_kernel** kernel);
/* The declaration, which lasts as long as the handle. */
kiln_status kiln_kernel_signature(const kiln_kernel* kernel, const char** signature);
void kiln_kernel_destroy(kiln_kernel* kernel);

/* A call keeps its arguments from one run to the next. It copies descriptions, never data. */
kiln_status kiln_call_create(const kiln_kernel* kernel, kiln_call** call);
kiln_status kiln_call_set_tensor(kiln_call* call, const char* name, const kiln_tensor* tensor);
/* A scalar for each member is a list of tensors of rank 0. */
kiln_status kiln_call_set_list(kiln_call* call, const char* name, const kiln_tensor* tensors,
                               size_t count);
kiln_status kiln_call_set_float(kiln_call* call, const char* name, double value);
/* Also for a bool, as 0 or 1. */
kiln_status kiln_call_set_int(kiln_call* call, const char* name, int64_t value);
kiln_status kiln_call_set_uint(kiln_call* call, const char* name, uint64_t value);
/* Leaves the argument out again. */
kiln_status kiln_call_unset(kiln_call* call, const char* name);
/* Memory on the tensors' device, aligned to 16. With NULL, Kiln allocates what it needs. */
kiln_status kiln_call_set_workspace(kiln_call* call, void* workspace, size_t size);
/* Loads or compiles, and launches nothing. `workspace_size` may be NULL. */
kiln_status kiln_call_prepare(kiln_call* call, size_t* workspace_size);
/* `stream` is a CUstream or a cudaStream_t. A call on the CPU has finished on return. */
kiln_status kiln_call_run(kiln_call* call, void* stream);
void kiln_call_destroy(kiln_call* call);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
