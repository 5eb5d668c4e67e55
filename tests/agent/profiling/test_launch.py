import pytest

from ci_matrix.agent.profiling.launch import Launch


@pytest.mark.parametrize(
    ("command", "size"),
    [
        ("torchrun --nproc_per_node 8 train.py", 8),
        ("docker run image python -m torch.distributed.run --standalone --nnodes=2 --nproc-per-node=4 t.py", 8),
        ("torchrun --nnodes 1:4 --nproc_per_node 8 train.py", None),
        ("torchrun --nproc_per_node $GPUS train.py", None),
        ("deepspeed --num_gpus=4 train.py --deepspeed ds.json", 4),
        ("deepspeed --hostfile hosts --num_gpus 4 train.py", None),
        ("deepspeed --include a:0,1@b:2 train.py", 3),
        ("deepspeed --include a:0,1@b train.py", None),
        ("torchrun \\\n  --nnodes 2 \\\n  --nproc_per_node '4' train.py", 8),
        ("python ../gaudi_spawn.py --world_size 8 --use_deepspeed train.py", 8),
        ("torchrun --nproc_per_node gpu train.py --world_size 1", None),
        ("accelerate launch --num_processes 6 train.py", 6),
        ("mpirun --bind-to core -np 16 python train.py -n 3", 16),
        ("srun -n 2 torchrun --nnodes 2 --nproc_per_node 8 train.py", 16),
        ("srun -n 2 torchrun --nproc_per_node gpu train.py", None),
        ("torchrun --nproc_per_node 2 a.py && torchrun --nproc_per_node 4 b.py", None),
        ("pytest -n 4 --num_gpus 2", None),
    ],
)
def test_the_world_size_that_a_launcher_is_asked_for(command, size):
    assert Launch(["sh", "-c", command]).world_size() == size


@pytest.mark.parametrize(
    "argv",
    [
        ["train", "--bf16", "--ds-config", "my ds.json"],
        ["train", "--ds_config=my ds.json", "--bf16"],
        ["sh", "-c", 'train --ds_config "my ds.json" --bf16; echo done'],
    ],
)
def test_flags_are_read_as_the_program_gets_them(argv):
    assert Launch(argv).flags == {"bf16": "", "ds_config": "my ds.json"}


def test_the_jobs_own_world_size_counts_last(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Launch(["python", "train.py"]).world_size() == 2
    assert Launch(["torchrun", "--nproc_per_node=8", "train.py"]).world_size() == 8
    assert Launch(["torchrun", "--nproc_per_node=8", "train.py"]).world_size([4, 4]) == 4
