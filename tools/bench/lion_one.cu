// Lion on one small tensor. With so few parameters, its launch is as cheap as any can be.
extern "C" __global__ void lion_one(float* p, const float* g, float* m, int size, float lr) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= size) return;
  const float blend = 0.9f * m[i] + 0.1f * g[i];
  p[i] -= lr * (float(blend > 0) - float(blend < 0));
  m[i] = 0.99f * m[i] + 0.01f * g[i];
}
