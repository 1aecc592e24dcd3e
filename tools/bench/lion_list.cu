// Lion over a list of f32 tensors, as one would write it without Kiln. NVRTC's time for this file
// is the floor for compiling a key.

struct Hyperparameters {
  float lr, beta1, beta2, decay;
};

constexpr int max_tensors = 160;
constexpr int threads = 256;

struct TensorTable {
  float* p[max_tensors];
  const float* g[max_tensors];
  float* m[max_tensors];
  long long size[max_tensors];
  int first_block[max_tensors];
  int count;
};

__device__ void update(float& p, float g, float& m, Hyperparameters h) {
  const float blend = fmaf(g, 1 - h.beta1, m * h.beta1);
  p = fmaf(float(blend > 0) - float(blend < 0), -h.lr, p * h.decay);
  m = fmaf(g, 1 - h.beta2, m * h.beta2);
}

extern "C" __global__ void __launch_bounds__(threads)
    lion_list(const __grid_constant__ TensorTable table, Hyperparameters h) {
  int t = 0;
  for (int end = table.count; end - t > 1;) {
    const int middle = (t + end) / 2;
    (table.first_block[middle] <= int(blockIdx.x) ? t : end) = middle;
  }
  float* p = table.p[t];
  const float* g = table.g[t];
  float* m = table.m[t];
  const long long i = ((long long)(blockIdx.x - table.first_block[t]) * threads + threadIdx.x) * 4;
  if (i + 4 <= table.size[t]) {
    float4 p4 = *(float4*)(p + i);
    const float4 g4 = *(const float4*)(g + i);
    float4 m4 = *(float4*)(m + i);
    update(p4.x, g4.x, m4.x, h);
    update(p4.y, g4.y, m4.y, h);
    update(p4.z, g4.z, m4.z, h);
    update(p4.w, g4.w, m4.w, h);
    *(float4*)(p + i) = p4;
    *(float4*)(m + i) = m4;
  } else {
    for (long long j = i; j < table.size[t]; ++j) update(p[j], g[j], m[j], h);
  }
}
