from pathlib import Path


def climb(run, *, rate):
    """Reads a file outside the study, prints, logs tied steps and leaves a file."""
    target = float(Path("/tmp/rlsweep_format_2/target.txt").read_text())
    height = 0.0
    for step in (10, 20, 20, 30):
        height += rate * (target - height) + run.rng.normal(scale=0.1)
        yield {"step": step, "return": height, "gap": target - height}
    print("finished with seed", run.seed)
    (run.folder / "height.txt").write_text(str(height))


def scale(run, *, size):
    return 10.0 * size + run.rng.normal(scale=0.1)


def peak(run, *, position):
    return run.rng.normal(scale=0.01) - abs(position - len(run.env or "") / 10)
