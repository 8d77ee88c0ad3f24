# Sets have_cuda, cuda_kernels, nccl and cuda_rpath. The host side is C. nvcc compiles the kernels
# as custom targets, since Meson's own CUDA language would take over the link of the whole worker.

cuda_host_sources = files('backend.c', 'copies.c', 'layers.c', 'memory.c', 'order.c', 'packet.c',
                          'pinned.c', 'products.c', 'queue.c', 'step.c', 'tiling.c', 'variant.c',
                          'quantized/layout.c', 'quantized/multiply.c', 'quantized/weights.c')
cuda_kernel_names = ['attention', 'attention_codes', 'attention_hopper', 'cast', 'heads',
                     'rowwise', 'sample', 'skinny', 'slots',
                     'quantized/activations', 'quantized/decode', 'quantized/stream',
                     'quantized/write']

cuda_host_sources += files('taps.c')
cuda_kernel_names += 'taps'

cuda_host_sources += files('prediction.c')
cuda_kernel_names += 'prediction'

cuda_host_sources += files('recurrence/recur.c')
cuda_kernel_names += ['recurrence/rows', 'recurrence/scan', 'recurrence/update']

cuda_host_sources += files('experts/mixture.c')
cuda_kernel_names += ['experts/grouped', 'experts/grouped_hopper', 'experts/route']

cuda_host_sources += files('latent/latent.c')
cuda_kernel_names += ['latent/attend', 'latent/products', 'latent/rows']

cuda_host_sources += files('sparse/sparse.c', 'streams/streams.c')
cuda_kernel_names += ['sparse/attention', 'sparse/index', 'streams/junction', 'streams/ngrams']

cuda_wanted = get_option('cuda')
cuda_home = run_command('sh', '-c', 'echo "${CUDA_HOME:-/usr/local/cuda}"', check: true)
nvcc = find_program(cuda_home.stdout().strip() / 'bin/nvcc', 'nvcc', '/usr/local/cuda/bin/nvcc',
                    required: cuda_wanted)
have_cuda = nvcc.found()
cuda_rpath = ''

if have_cuda
  fs = import('fs')
  toolkit = fs.parent(fs.parent(nvcc.full_path()))
  # A distribution's toolkit lies where the compiler and the loader already look.
  cuda_includes = toolkit == '/usr' ? [] : ['-isystem', toolkit / 'include']
  cuda_libraries = []
  if toolkit != '/usr'
    cuda_libraries = [toolkit / (fs.is_dir(toolkit / 'lib64') ? 'lib64' : 'lib')]
  endif

  nvcc_says = run_command(nvcc, '--version', check: true).stdout()
  nvcc_version = nvcc_says.split('release ')[1].split(',')[0]
  cudart = cc.find_library('cudart_static', dirs: cuda_libraries, required: false)
  libnccl = cc.find_library('nccl', dirs: cuda_libraries, required: false)

  cuda_lacks = ''
  if nvcc_version.version_compare('<12.0')
    cuda_lacks = 'CUDA Toolkit 12.0 or later, not ' + nvcc_version
  elif not cudart.found() or not cc.has_header('cublasLt.h', args: cuda_includes)
    cuda_lacks = 'the CUDA runtime and cuBLAS, with their headers'
  elif not libnccl.found() or not cc.has_header('nccl.h', args: cuda_includes)
    cuda_lacks = 'NCCL, with its header'
  endif
  if cuda_lacks != ''
    assert(not cuda_wanted.enabled(), 'The CUDA back end needs ' + cuda_lacks)
    warning('Building without CUDA, which needs ' + cuda_lacks)
    have_cuda = false
  endif
endif

if not have_cuda
  nccl = declare_dependency()
  cuda_kernels = declare_dependency(
    link_with: static_library('cuda_kernels', 'absent.c', dependencies: base),
    dependencies: base,
  )
  subdir_done()
endif

cuda_rpath = ':'.join(cuda_libraries)
cuda_headers = declare_dependency(compile_args: cuda_includes)
nccl = declare_dependency(dependencies: [cuda_headers, libnccl])

# --fmad=false, as -ffp-contract=off: a fused multiply-add appears only where the source has one.
nvcc_flags = ['-std=c++17', '-O2', '--fmad=false', '-I' + meson.project_source_root(),
              '-Xcompiler=-fPIC,-Wall,-Wextra,-Wno-missing-field-initializers,-fno-exceptions']
if get_option('werror')
  nvcc_flags += ['--Werror=all-warnings', '-Xcompiler=-Werror']
endif
architectures = get_option('gpu_architectures')
targets = []
foreach architecture : architectures
  targets += '-gencode=arch=compute_@0@,code=sm_@0@'.format(architecture)
endforeach
targets += '-gencode=arch=compute_@0@,code=compute_@0@'.format(architectures[-1])
# wgmma exists in this one target, whose code no other GPU can load.
hopper_target = ['-gencode=arch=compute_90a,code=sm_90a']

cuda_objects = []
foreach name : cuda_kernel_names
  cuda_objects += custom_target(name.underscorify() + '.cu.o',
    input: name + '.cu',
    output: name.underscorify() + '.cu.o',
    depfile: name.underscorify() + '.cu.d',
    command: [nvcc, nvcc_flags, name.endswith('_hopper') ? hopper_target : targets,
              '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'],
  )
endforeach

# Neither libcuda nor cuBLASLt is linked: both are loaded when a GPU is opened. So Meson would give
# a program no run path to the toolkit, where the loader may not look by itself.
cuda_needs = [base, cpu_kernels, threads, openmp, cudart, cc.find_library('stdc++'),
              cc.find_library('dl'), cc.find_library('rt')]
cuda_kernels = declare_dependency(
  link_with: static_library('cuda_kernels', cuda_host_sources, cuda_objects,
                            dependencies: [cuda_headers, cuda_needs]),
  link_args: cuda_rpath == '' ? [] : ['-Wl,-rpath,' + cuda_rpath],
  dependencies: cuda_needs,
)
