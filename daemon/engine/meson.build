engine_needs = [common, proto, libcrypto]
engine = declare_dependency(
  link_with: static_library('engine',
    'block_pool.c', 'engine.c', 'lifecycle.c', 'plan.c', 'prefix_key.c', 'records.c', 'request.c',
    'routes.c', 'scheduler.c', 'speculation.c', 'wait_queue.c',
    dependencies: engine_needs,
  ),
  dependencies: engine_needs,
)
