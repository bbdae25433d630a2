"""The `gpu` backend: WGSL shaders, written at run time, on any adapter that WebGPU reaches."""
