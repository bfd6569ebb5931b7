#!/usr/bin/env bash
# Usage: [HOSTS=node1,node2] [RANKS_PER_NODE=8] [KEEL=path/to/keel] mpirun.sh RECIPE [key=value ...]
# For Open MPI. With MPICH: mpirun -hosts node1,node2 -ppn 8 keel train RECIPE
set -euo pipefail

ranks=${RANKS_PER_NODE:-8}
hosts=${HOSTS:-localhost}
# Left to itself, mpirun would pin each rank to one core.
exec mpirun --host "${hosts//,/:$ranks,}:$ranks" --bind-to none "${KEEL:-keel}" train "$@"
