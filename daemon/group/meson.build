group_needs = [common, proto]
group = declare_dependency(
  link_with: static_library('group', 'allocation.c', 'group.c', 'hostfile.c', 'launch.c', 'placement.c', 'roll.c',
    c_args: '-DOPEN_MPI_MAJOR=' + mpi.version().split('.')[0],
    dependencies: group_needs,
  ),
  dependencies: group_needs,
)
