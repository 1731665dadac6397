"""Fills the cache with the kernels that halfstep-check runs, on all cores: python .ci/compile_kernels.py 90"""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

from halfstep.check import sample_programs
from halfstep.ops.runtimes import nvrtc

if __name__ == "__main__":
    programs, architecture = {program for _, program in sample_programs()}, nvrtc.architecture_for(int(sys.argv[1]))
    with ProcessPoolExecutor() as pool:
        list(pool.map(nvrtc.cached_image, programs, itertools.repeat(architecture)))
