executable('bandwidth', 'bandwidth.c', dependencies: [base, openmp])
executable('bench_steps', 'steps.c', dependencies: [ops_deps, cuda_kernels])
executable('bench_ops', 'ops.c', dependencies: [ops_deps, cuda_kernels, openmp])
executable('bench_experts', 'experts.c', mixture_sources,
           dependencies: [ops_deps, cuda_kernels, openmp])
if have_emulator
  executable('bench_experts_emulated', 'experts.c', mixture_sources,
             dependencies: [ops_deps, emulated_cuda_kernels])
  executable('bench_ops_emulated', 'ops.c', dependencies: [ops_deps, emulated_cuda_kernels])
endif
executable('bench_recurrence', 'recurrence.c', mixer_sources,
           dependencies: [ops_deps, cuda_kernels, openmp])
if have_emulator
  executable('bench_recurrence_emulated', 'recurrence.c', mixer_sources,
             dependencies: [ops_deps, emulated_cuda_kernels])
endif
executable('bench_latents', 'latents.c', latent_layer_sources,
           dependencies: [ops_deps, cuda_kernels, openmp])
if have_emulator
  executable('bench_latents_emulated', 'latents.c', latent_layer_sources,
             dependencies: [ops_deps, emulated_cuda_kernels])
endif
executable('bench_streams', 'streams.c', flash_sources,
           dependencies: [ops_deps, cuda_kernels, openmp])
if have_emulator
  executable('bench_streams_emulated', 'streams.c', flash_sources,
             dependencies: [ops_deps, emulated_cuda_kernels])
endif
