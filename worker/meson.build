worker_needs = [common, proto, mpi, hwloc, pcre2, xxhash, openmp, threads]

# All but main and NCCL, which the tests replace.
worker_core = declare_dependency(
  link_with: static_library('worker',
    'blueprint.c', 'budget.c', 'chores.c', 'cores.c', 'device.c', 'inspect.c', 'link.c', 'runner.c', 'slots.c',
    'checkup.c', 'collective/agreement.c', 'collective/mpi.c', 'collective/world.c',
    'drafts/drafter.c', 'drafts/drafting.c', 'drafts/ledger.c', 'layers/join.c',
    'layers/taps.c',
    'layers/index.c', 'layers/ngrams.c', 'layers/streams.c', 'models/qwen4_exp.c',
    'weights/table.c', 'weights/table_file.c',
    'layers/latent.c', 'models/deepseek_v3.c', 'models/glm5_next.c',
    'layers/attention.c', 'layers/experts.c', 'layers/kv_cache.c', 'layers/recurrent.c',
    'layers/mlp.c', 'layers/parts.c', 'layers/rope.c', 'layers/shard.c',
    'models/llama.c', 'models/mistral.c', 'models/model.c', 'models/phi3.c', 'models/qwen2.c',
    'models/mixtral.c', 'models/nemotron_h.c', 'models/qwen3.c', 'models/qwen3_next.c',
    'weights/dummy.c', 'weights/entry_io.c', 'weights/folder.c', 'weights/loader.c',
    'weights/name_list.c', 'weights/packing.c', 'weights/patience.c', 'weights/registry.c',
    'weights/names.c', 'weights/sleep.c', 'weights/tcp_store.c',
    'weights/format.c', 'weights/gguf_blocks.c', 'weights/guess.c', 'weights/online.c',
    'weights/rounding.c', 'weights/source_check.c',
    'weights/summary.c', 'weights/unpack.c', 'weights/weight.c',
    dependencies: worker_needs,
  ),
  dependencies: worker_needs,
)
if have_cuda
  worker_sources = files('main.c', 'collective/nccl.c', 'weights/trainer.c',
                         'weights/trainer_group.c')
else
  worker_sources = files('main.c', 'collective/no_nccl.c', 'weights/no_trainer.c')
endif

executable('rouse-worker', worker_sources,
  dependencies: [worker_core, cpu_kernels, cuda_kernels, nccl],
  link_args: '-Wl,--build-id',
  install: true,
  install_rpath: cuda_rpath,
)
