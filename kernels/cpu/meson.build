# The files under vector/ are compiled once for each instruction set; cpu_open picks one.
cpu_instruction_sets = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  cpu_instruction_sets += {
    'avx2': ['-DISA_AVX2', '-mavx2', '-mfma', '-mf16c'],
    'avx512': ['-DISA_AVX512', '-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl', '-mfma'],
  }
endif

cpu_vector_libraries = []
foreach name, flags : cpu_instruction_sets
  cpu_vector_libraries += static_library('cpu_' + name,
    'vector/attention.c', 'vector/heads.c', 'vector/split.c',
    'vector/decoding.c', 'vector/integers.c',
    'vector/install.c', 'vector/linear.c', 'vector/product.c',
    'vector/experts.c', 'vector/router.c',
    'vector/latent.c', 'vector/latent_keys.c',
    'vector/index.c', 'vector/ngrams.c', 'vector/rows.c', 'vector/streams.c',
    'vector/project.c', 'vector/recurrence.c', 'vector/sample.c', 'vector/scan.c',
    c_args: flags,
    dependencies: base,
  )
endforeach

cpu_kernels = declare_dependency(
  link_with: static_library('cpu_kernels',
    'backend.c', 'matrix.c', 'memory.c', 'planes.c', 'quantizer.c', 'sheets.c', 'step.c', 'team.c',
    'prediction.c', 'taps.c',
    link_whole: cpu_vector_libraries,
    dependencies: [base, threads],
  ),
  dependencies: [base, threads],
)
