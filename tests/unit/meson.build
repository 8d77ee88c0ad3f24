unit_needs = [common, cmocka]
unit = declare_dependency(
  link_with: static_library('unit', 'unit.c', dependencies: unit_needs),
  dependencies: unit_needs,
)

foreach topic, needs : {
  'capacity': [],
  'config': [],
  'cores': [worker_core, cpu_kernels],
  'hostfile': [group],
  'json': [],
  'json_out': [api],
  'messages': [],
  'number': [],
  'packing': [worker_core],
  'registry': [worker_core, cpu_kernels],
  'rope': [worker_core, cpu_kernels],
  'router': [],
  'safetensors': [],
  'shard': [worker_core],
  'slots': [worker_core],
}
  test(topic,
    executable('test_' + topic, 'test_@0@.c'.format(topic), dependencies: [unit, needs]),
    suite: 'unit',
    kwargs: tap,
  )
endforeach
