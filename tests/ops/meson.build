ops_needs = [common, cpu_kernels, cmocka, threads]
ops_deps = declare_dependency(
  link_with: static_library('ops_rig',
    'plan.c', 'probe.c', 'rig.c', 'sampler_cases.c', 'sampler_reference.c', 'toy.c', 'transcript.c',
    dependencies: ops_needs,
  ),
  dependencies: ops_needs,
)

# The emulator builds these too, with EMULATED.
cuda_ops_sources = files('test_cuda.c')
test('cuda_ops',
  executable('test_cuda_ops', cuda_ops_sources, dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
cuda_kv_sources = files('test_cuda_kv.c')
test('cuda_kv',
  executable('test_cuda_kv', cuda_kv_sources, dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
tap_sources = files('test_taps.c', 'ranks.c')
test('cpu_taps', executable('test_cpu_taps', tap_sources, dependencies: ops_deps), kwargs: tap)
test('cuda_taps',
  executable('test_cuda_taps', tap_sources, c_args: '-DON_CUDA',
             dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
cuda_quantized_sources = files('test_cuda_quantized.c', 'coded.c', 'coded_layer.c')
cuda_weights_sources = files('test_cuda_weights.c')
if have_cuda
  test('cuda_weights',
    executable('test_cuda_weights', cuda_weights_sources,
               dependencies: [ops_deps, cuda_kernels, cuda_headers]),
    suite: 'gpu',
    kwargs: tap,
  )
  test('cuda_quantized',
    executable('test_cuda_quantized', cuda_quantized_sources,
               dependencies: [ops_deps, cuda_kernels, cuda_headers]),
    suite: 'gpu',
    kwargs: tap,
  )
endif

test('cpu_ops',
  executable('test_cpu_ops', 'test_cpu.c', 'reference.c', dependencies: ops_deps),
  kwargs: tap,
)
test('cpu_bits',
  executable('test_cpu_bits', 'test_cpu_bits.c', 'ranks.c', dependencies: ops_deps),
  kwargs: tap,
)
test('cpu_kv', executable('test_cpu_kv', 'test_cpu_kv.c', dependencies: ops_deps), kwargs: tap)
test('cpu_quantized',
  executable('test_cpu_quantized', 'test_cpu_quantized.c', dependencies: ops_deps),
  kwargs: tap,
)
mixture_sources = files('mixture.c', 'mixture_reference.c', 'coded.c', 'ranks.c')
test('cpu_experts',
  executable('test_cpu_experts', 'test_cpu_experts.c', mixture_sources, dependencies: ops_deps),
  kwargs: tap,
)
mixer_sources = files('mixer.c', 'coded.c')
test('cpu_recurrence',
  executable('test_cpu_recurrence', 'test_cpu_recurrence.c', mixer_sources, dependencies: ops_deps),
  kwargs: tap,
)
cuda_recurrence_sources = files('test_cuda_recurrence.c') + mixer_sources
test('cuda_recurrence',
  executable('test_cuda_recurrence', cuda_recurrence_sources,
             dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
latent_layer_sources = files('latent_layer.c', 'coded.c')
test('cpu_latents',
  executable('test_cpu_latents', 'test_cpu_latents.c', latent_layer_sources, dependencies: ops_deps),
  kwargs: tap,
)
cuda_latents_sources = files('test_cuda_latents.c') + latent_layer_sources
test('cuda_latents',
  executable('test_cuda_latents', cuda_latents_sources, dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
flash_sources = files('flash.c')
streams_sources = files('test_streams.c') + flash_sources
test('cpu_streams', executable('test_cpu_streams', streams_sources, dependencies: ops_deps),
     kwargs: tap)
test('cuda_streams',
  executable('test_cuda_streams', streams_sources, c_args: '-DON_CUDA',
             dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
cuda_experts_sources = files('test_cuda_experts.c') + mixture_sources
test('cuda_experts',
  executable('test_cuda_experts', cuda_experts_sources, dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)
