import pytest

from ci_matrix.agent.profiling.metrics import Metrics, divergence

STEP = (
    "[rank0]:[titan] - INFO - \x1b[31mstep: {}  \x1b[32mloss:  7.53410  \x1b[38;2;180;60;0mgrad_norm: 10.6447  "
    "\x1b[36mmemory: 51.20GiB(64.7%)  tps: 7,282  tflops: 98.10  mfu: {}\x1b[39m\n"
)


def test_the_last_training_step():
    text = STEP.format(20, "10.02%") + STEP.format(19, "9%") + "validate step: 21  loss: 1.0\n"
    expected = {
        "step": 20,
        "loss": 7.5341,
        "grad_norm": 10.6447,
        "memory_gib": 51.2,
        "tokens_per_second": 7282,
        "tflops": 98.1,
    }
    assert Metrics().read(text).finite == {**expected, "mfu_percent": 10.02}
    assert Metrics().read(STEP.format(20, "N/A")).finite == expected


@pytest.mark.parametrize(
    ("lines", "finite", "non_finite", "first_bad_step"),
    [
        ("1:7.5 2:nan 3:nan", {"step": 3}, {"loss": "nan"}, 2),
        ("1:7.5 2:-inf", {"step": 2}, {"loss": "-inf"}, 2),
        ("1:NaN", {"step": 1}, {"loss": "nan"}, 1),
        ("5:inf 5:7.5 4:7.6", {"step": 5}, {"loss": "inf"}, 5),  # other ranks
        ("20:nan 1:7.5 30:7.0", {"step": 20}, {"loss": "nan"}, 20),  # a later run
        ("20:7.0 1:7.5 2:7.4", {"step": 2, "loss": 7.4}, {}, None),
        ("1:nan 2:7.4", {"step": 2, "loss": 7.4}, {}, 1),
    ],
)
def test_a_loss_that_is_not_finite_is_never_hidden(lines, finite, non_finite, first_bad_step):
    metrics = Metrics()
    for line in lines.split():
        metrics.read("step: {}  loss: {}\n".format(*line.split(":")))
    first = metrics.first_bad and metrics.first_bad["step"]
    assert (metrics.finite, metrics.non_finite, first) == (finite, non_finite, first_bad_step)


@pytest.mark.parametrize(
    ("line", "others"),
    [
        ("{'loss': @, 'grad_norm': 1.5, 'learning_rate': 1e-05, 'epoch': 0.2}", {"grad_norm": 1.5}),
        ("{'loss': '@', 'grad_norm': '1.5', 'epoch': '0.2'}", {"grad_norm": 1.5}),
        (
            " iteration   10/  100 | time per iteration (ms): 9.1 | lm loss: @ | loss scale: 4.0 | grad norm: 2.000 |",
            {"step": 10, "grad_norm": 2},
        ),
        ("Epoch 0:  60%|##  | 6/10 [00:01<00:01, 4.0it/s, val_loss=9.0, train_loss=@]", {}),
        ("step 10: train loss @, val loss 9.0", {"step": 10}),
        ("iter 10: loss @, time 100.0ms", {"step": 10}),
        ("Step 10 | loss:@ lr:2e-05 tokens_per_second_per_gpu:100.0", {"step": 10, "tokens_per_second": 100}),
        ("steps: 10 loss: @ iter time (s): 0.2 samples/sec: 9.1", {"step": 10}),
        ("global_step=10,loss=tensor(@, grad_fn=<MseLossBackward0>)", {"step": 10}),
        ('{"train/loss": @, "step": 10}', {"step": 10}),
        ("Train Epoch: 1 [640/60000 (1%)]\tLoss: @", {}),
        ("03:00:00 - eval - INFO - step: 10  loss: @  memory: 900MiB", {"step": 10}),
    ],
)
@pytest.mark.parametrize(("word", "kept"), [("nan", "nan"), ("NAN", "nan"), ("-Infinity", "-inf"), ("inf.0", "inf")])
def test_the_loss_as_trainers_print_it(line, others, word, kept):
    metrics = Metrics().read(line.replace("@", "2.5E+00"))
    assert metrics.last == {"loss": 2.5, **others} and not divergence(metrics)
    metrics.read(line.replace("@", word))
    assert (metrics.finite, metrics.non_finite) == (others, {"loss": kept})


@pytest.mark.parametrize(
    "line",
    [
        "tests/test_a.py::test_skips[loss=nan] PASSED",
        "epoch 0, best loss: inf",
        "step 1 best_loss=inf aux_loss=nan",
        "step 1: loss info follows, loss scale: inf",
        "Validation epoch 3: loss: 1.0",
        "Test set: Average loss: 0.5, step 3",
        "    loss = float('nan')",
        "packet loss: 0.0",
    ],
)
def test_what_is_no_training_step(line):
    assert not Metrics().read(line).last


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("step 4 loss 2.0\nLoss is nan, stopping training", "The loss is nan at the end."),
        ("loss: inf\nloss: 2.0", "The loss was not finite earlier, though it is at the end."),
        ("step 4 loss nan\nmean loss: 2.0", "The loss is nan at step 4. It was first not finite at step 4."),
        (
            "{'loss': 0.0, 'grad_norm': nan, 'epoch': 1}\n{'train_runtime': 9.0, 'train_loss': 0.4, 'epoch': 1}",
            "The loss is 0 and the gradient norm nan at the end, which is how Transformers shows nan.",
        ),
        ("step: 4  loss: 2.0  grad_norm: inf", None),  # an fp16 overflow, after which the step is skipped
    ],
)
def test_the_warning(text, warning):
    assert divergence(Metrics().read(text)) == warning
