# Sets emulated_cuda_kernels: the CUDA back end's own sources, on an emulated GPU. The emulator takes
# its types from the toolkit's headers, and switches between threads in x86-64 assembly.
have_emulator = (have_cuda and host_machine.cpu_family() == 'x86_64'
                 and add_languages('cpp', native: false, required: false))
emulated_cuda_kernels = dependency('', required: false)

test('cuda_tiling',
  executable('test_cuda_tiling', 'test_tiling.c', '../../../kernels/cuda/tiling.c',
             dependencies: ops_deps),
  kwargs: tap,
)

path_sources = files('test_paths.c', '../ranks.c')
test('cuda_paths',
  executable('test_cuda_paths', path_sources, dependencies: [ops_deps, cuda_kernels]),
  suite: 'gpu',
  kwargs: tap,
)

if have_emulator
  cpp_options = ['cpp_std=gnu++17']
  # Kernels read memory as whole vectors. As on a GPU, a misaligned one is a fault.
  cpp_flags = ['-ffp-contract=off', '-fno-strict-aliasing', '-fcf-protection=none',
               '-Wno-unknown-pragmas', '-Wno-missing-field-initializers']
  emulated_kernels = []
  foreach name : cuda_kernel_names
    emulated_kernels += static_library('emulated_' + name.underscorify(), 'kernels.cpp',
      cpp_args: cpp_flags + ['-DKERNEL_SOURCE="kernels/cuda/@0@.cu"'.format(name),
                             '-fsanitize=alignment', '-fsanitize-undefined-trap-on-error'],
      override_options: cpp_options + ['optimization=1'],
      dependencies: [base, cuda_headers],
    ).extract_all_objects(recursive: false)
  endforeach
  # The scheduler checks its own bounds, and under a sanitizer would take most of the time.
  emulated_kernels += static_library('emulated_simt', 'simt.cpp', 'hopper.cpp',
    cpp_args: cpp_flags + ['-fno-sanitize=all'],
    override_options: cpp_options + ['optimization=3'],
    dependencies: [base, cuda_headers],
  ).extract_all_objects(recursive: false)
  emulator_needs = [base, cpu_kernels, threads, openmp]
  emulated_cuda_kernels = declare_dependency(
    link_with: static_library('emulated_cuda',
      cuda_host_sources, 'cublas.cpp', 'memory.cpp', 'runtime.cpp', 'sharing.cpp',
      objects: emulated_kernels,
      c_args: ['-Ddlopen=emulator_dlopen', '-Ddlsym=emulator_dlsym'],
      cpp_args: cpp_flags,
      override_options: cpp_options,
      dependencies: [emulator_needs, cuda_headers],
    ),
    dependencies: emulator_needs,
  )

  test('emulated_taps',
    executable('test_emulated_taps', tap_sources, c_args: '-DON_CUDA',
               dependencies: [ops_deps, emulated_cuda_kernels]),
    kwargs: tap,
  )
  foreach name, sources : {'emulated_ops': cuda_ops_sources, 'emulated_paths': path_sources,
                           'emulated_weights': cuda_weights_sources, 'emulated_kv': cuda_kv_sources,
                           'emulated_recurrence': cuda_recurrence_sources,
                           'emulated_latents': cuda_latents_sources,
                           'emulated_streams': streams_sources,
                           'emulated_experts': cuda_experts_sources,
                           'emulated_quantized': cuda_quantized_sources}
    test(name,
      executable('test_' + name, sources,
                 c_args: '-DEMULATED',
                 dependencies: [ops_deps, emulated_cuda_kernels, cuda_headers]),
      kwargs: tap,
    )
  endforeach
endif
