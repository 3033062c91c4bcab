// Has each of the faults that tools/dev/check_ptx.py looks for. It is never linked.
__global__ void faulty_kernel(float* values, int index) {
  float local[64];
  for (int i = 0; i < 64; ++i) local[i] = __fdividef(values[i], values[64 + i]);
  float x = local[index];
  asm("add.rn.ftz.f32 %0, %0, %0; mul.f32 %0, %0, %0;" : "+f"(x));
  values[0] = x;
}
