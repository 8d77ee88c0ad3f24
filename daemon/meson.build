subdir('engine')
subdir('group')
subdir('hub')
subdir('text')
subdir('chat')
subdir('api')
subdir('cli')

# The coordinator links neither CUDA nor MPI.
executable('rouse', cli_sources, 'cli/serve_flags.c', 'cli/speculative_config.c',
           dependencies: api, install: true)
