"""`rouse doctor` on one host: on the CPU, on emulated GPUs, and with things to mend."""

import os
import re

import psutil
import pytest
from server import BUILD, rouse

EMULATED_WORKER = BUILD / "tests/e2e/drivers/emulated-worker"
emulated = pytest.mark.skipif(
    not EMULATED_WORKER.exists(), reason="the emulator is built only with the CUDA Toolkit"
)


def doctor(*flags, **env):
    done = rouse("doctor", *flags, env={**os.environ, **{k: str(v) for k, v in env.items()}})
    assert done.returncode == ("FAULT" in done.stdout), done.stdout + done.stderr
    return done.stdout


def has(report, pattern):
    return re.search(f"^{pattern}", report, re.MULTILINE)


def test_sound_ranks():
    report = doctor("-tp=3", "--device=cpu")
    topics = re.findall(r"^ok +(\w[\w-]*)", report, re.MULTILINE)
    assert topics == ["launch", "MPI", "rank", "rank", "rank", "all-reduce"]
    assert "MPI sums rightly over 3 ranks" in report and "to mend" not in report


def test_one_rank_is_not_taken_for_a_sum():
    assert has(doctor("--device=cpu"), r"note +all-reduce .*\n +to mend: give -tp")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a host without a GPU")
def test_lacking_a_gpu_is_a_fault_only_if_one_is_asked_for():
    assert has(doctor(), r"note +(CUDA|driver) .*\n +to mend: for GPUs, install")
    assert has(doctor("--device=cuda"), r"FAULT +(CUDA|driver) .*\n +to mend: for GPUs, install")


def test_a_launcher_that_is_not_installed():
    assert has(doctor(PATH="/nowhere"), r"FAULT +launch +cannot run mpirun.*\n.*install Open MPI")


@emulated
def test_emulated_gpus():
    report = doctor("-tp=2", "--device=cuda", ROUSE_WORKER=EMULATED_WORKER)
    for line in ("driver", "CUDA", "NCCL", "rank 0 .*cuda:0", "rank 1 .*cuda:1"):
        assert has(report, f"ok +{line}"), report
    assert "NCCL sums rightly over 2 ranks" in report
    crowded = doctor("-tp=8", "--device=cuda", ROUSE_WORKER=EMULATED_WORKER)
    assert has(crowded, "FAULT +connect .*need a GPU each")


def machine(processors):
    """For hwloc: a NUMA node for each processor, with the emulator's GPUs the other way round."""

    def part(kind, index, mask, nodes, inside=""):
        cpuset = ",".join(re.findall(".{8}", f"{mask:0256x}"))
        sets = {"cpuset": cpuset, "nodeset": f"{nodes:08x}"}
        words = " ".join(f'{k}="0x{v}" complete_{k}="0x{v}"' for k, v in sets.items())
        return f'<object type="{kind}" os_index="{index}" {words}>{inside}</object>'

    packages = ""
    for node, processor in enumerate(processors):
        sets = 1 << processor, 1 << node
        address = f"0000:0{1 - node}:00.0"
        gpu = f'<object type="PCIDev" pci_busid="{address}" pci_type="0302 [10de:0] [0:0] 0"/>'
        core = part("Core", node, *sets, part("PU", processor, *sets))
        packages += part("Package", node, *sets, part("NUMANode", node, *sets) + core + gpu)
    whole = part("Machine", 0, sum(1 << p for p in processors), 3, packages)
    return f'<topology version="2.0">{whole}</topology>'


@emulated
@pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="needs two processors")
def test_ranks_are_bound_near_their_gpus(tmp_path):
    first, second = psutil.Process().cpu_affinity()[:2]
    (tmp_path / "machine.xml").write_text(machine([first, second]))
    env = {"HWLOC_XMLFILE": tmp_path / "machine.xml", "HWLOC_THISSYSTEM": 1}
    report = doctor("-tp=2", "--device=cuda", ROUSE_WORKER=EMULATED_WORKER, **env)
    assert has(report, rf"ok +rank 0 .*cuda:0.* processors {second}( |$)"), report
    assert has(report, rf"ok +rank 1 .*cuda:1.* processors {first} and NUMA node 0$"), report
