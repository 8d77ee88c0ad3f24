# Status and number types stand apart: they are all that the kernels may use.
base = declare_dependency(
  link_with: static_library('base', 'number.c', 'status.c', include_directories: root),
  include_directories: root,
  dependencies: math,
)

common_needs = [base, jansson, zmq, protobuf_c, libevent, libcrypto, threads]
common = declare_dependency(
  link_with: static_library('common',
    'alloc.c', 'capacity.c', 'gate.c', 'json.c', 'keys.c', 'log.c', 'progress.c', 'router.c', 'wire.c',
    'checkpoint/checkpoint.c', 'checkpoint/gguf.c', 'checkpoint/gguf_model.c',
    'checkpoint/gguf_names.c', 'checkpoint/gguf_values.c', 'checkpoint/model_files.c',
    'checkpoint/config.c', 'checkpoint/config_glm.c',
    'checkpoint/config_latent.c', 'checkpoint/config_layers.c',
    'checkpoint/config_streams.c',
    'checkpoint/config_rope.c', 'checkpoint/fields.c', 'checkpoint/mapped_file.c',
    'checkpoint/quantization.c', 'checkpoint/safetensors.c', 'checkpoint/tensor.c',
    'build_id.c',
    dependencies: common_needs,
  ),
  dependencies: common_needs,
)
